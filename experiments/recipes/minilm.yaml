# A baseline in its own form runs its best trial of tuning-minilm.
task: minilm
sparsity: [0.9]
methods: [dense, pdp, pdp@magnitude, magnitude, magnitude@score, str, optg, feather, feather@score]
method_args:
  pdp@magnitude: {score: magnitude}
  magnitude: {allocation: erk}
  magnitude@score: {score: sensitivity}
  str: {allocation: erk}
  optg: {score_optimizer: adam, allocation: erk}
  feather: {allocation: erk}
  feather@score: {score: sensitivity}
# On a CPU with no bfloat16 instructions, --trainer.precision 32-true is quicker.
trainer: {precision: bf16-mixed}
