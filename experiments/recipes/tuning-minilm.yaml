# One ranking by magnitude suits neither a fresh head nor pretrained layers of different scales.
task: minilm
sparsity: [0.9]
split: validation
seeds: [0]
methods: [magnitude, feather, str, optg]
tune:
  magnitude: [{}, {allocation: erk}]
  feather: [{}, {allocation: [uniform, erk]}]
  str:
    - {allocation: [{network.classifier: 0.5}, uniform, erk]}
    - {allocation: erk, warmup: 0.1, ramp: 0.3}
  optg:
    - {score_optimizer: adam}
    - {score_optimizer: adam, allocation: erk}
    - {allocation: erk, warmup: 0.1, ramp: 0.3, schedule: cubic}
trainer: {precision: bf16-mixed}
