task: sst2
sparsity: [0.9]
methods: [dense, pdp, pdp@magnitude, magnitude, str, optg, feather]
method_args:
  pdp@magnitude: {score: magnitude}
seeds: [0]
# On a CPU with no bfloat16 instructions, --trainer.precision 32-true is quicker.
trainer: {precision: bf16-mixed}
