# The baselines without an @, and pdp@published, run their best trials of tuning-minilm.
task: minilm
sparsity: [0.9]
methods: [dense, pdp, pdp@published, pdp@magnitude, magnitude, magnitude@score, str, optg,
  feather, feather@score]
method_args:
  pdp@published: {tau: 3.0e-3, schedule: linear, allocation: global_once, warmup: 0.1, ramp: 0.3}
  pdp@magnitude: {score: magnitude, allocation: global}
  magnitude@score: {score: sensitivity}
  str: {gain: 8}
  optg: {score_optimizer: adam}
  feather@score: {score: sensitivity}
# On a CPU with no bfloat16 instructions, --trainer.precision 32-true is quicker.
trainer: {precision: bf16-mixed}
