task: minilm
sparsity: [0.9]
split: validation
seeds: [0]
methods: [pdp, pdp@published, magnitude, str, optg, feather]
method_args:
  pdp@published: {schedule: linear, allocation: global_once}
tune:
  pdp:
    - {}
    - {warmup: 0.15, ramp: 0.45, anneal: 0.3}
    - {warmup: 0.0, ramp: 0.5, anneal: 0.35}
  pdp@published:
    - {tau: 1.0e-3, warmup: 0.15, ramp: 0.45}
    - {tau: [1.0e-3, 3.0e-3], warmup: 0.1, ramp: 0.3}
  magnitude: [{}, {allocation: [uniform, global]}]
  str: [{}, {gain: [1, 8]}]
  optg: [{}, {score_optimizer: adam, from_magnitude: [true, false]}]
  feather: [{}, {allocation: [uniform, global]}]
trainer: {precision: bf16-mixed}
