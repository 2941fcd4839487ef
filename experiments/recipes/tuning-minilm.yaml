# One ranking by magnitude suits neither a fresh head nor pretrained layers of different scales.
task: minilm
sparsity: [0.9]
split: validation
seeds: [0]
methods: [magnitude, magnitude@erk, feather, feather@uniform, feather@erk,
  str@head, str@uniform, str@erk, str@early, optg@adam, optg@adam-erk, optg@early]
method_args:
  magnitude@erk: {allocation: erk}
  feather@uniform: {allocation: uniform}
  feather@erk: {allocation: erk}
  str@head: {allocation: {network.classifier: 0.5}}
  str@uniform: {allocation: uniform}
  str@erk: {allocation: erk}
  str@early: {allocation: erk, warmup: 0.1, ramp: 0.3}
  optg@early: {allocation: erk, warmup: 0.1, ramp: 0.3, schedule: cubic}
  optg@adam: {score_optimizer: adam}
  optg@adam-erk: {score_optimizer: adam, allocation: erk}
trainer: {precision: bf16-mixed}
