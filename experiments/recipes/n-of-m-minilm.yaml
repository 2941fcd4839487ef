# The baselines run their best trials of tuning-n-of-m.
task: minilm
seeds: [0]
methods: [dense, pdp@2:4, pdp@2:4-magnitude, magnitude@2:4, srste@2:4,
  pdp@1:4, pdp@1:4-magnitude, magnitude@1:4, srste@1:4]
method_args:
  pdp@2:4: {pattern: "2:4"}
  pdp@2:4-magnitude: {pattern: "2:4", score: magnitude}
  magnitude@2:4: {pattern: "2:4"}
  srste@2:4: {pattern: "2:4", warmup: 0.15, ramp: 0.45, decay: 2.0e-2}
  pdp@1:4: {pattern: "1:4"}
  pdp@1:4-magnitude: {pattern: "1:4", score: magnitude}
  magnitude@1:4: {pattern: "1:4"}
  srste@1:4: {pattern: "1:4", warmup: 0.15, ramp: 0.45, decay: 2.0e-2}
# On a CPU with no bfloat16 instructions, --trainer.precision 32-true is quicker.
trainer: {precision: bf16-mixed}
