task: shakespeare
sparsity: [0.9]
split: validation
seeds: [0]
methods: [pdp, pdp@published, pdp@magnitude, rectified, magnitude, str, optg, feather]
method_args:
  pdp@published: {tau: 3.0e-3, schedule: linear, allocation: global_once}
  pdp@magnitude: {score: magnitude}
tune:
  pdp:
    - {}
    - {warmup: 0.15, ramp: 0.45, anneal: 0.3}
    - {warmup: 0.0, ramp: 0.5, anneal: 0.35}
  pdp@published:
    - {warmup: 0.15, ramp: [0.45, 0.7]}
    - {warmup: 0.1, ramp: 0.3}
  pdp@magnitude:
    - {warmup: 0.15, ramp: 0.45, anneal: 0.2}
    - {warmup: 0.0, ramp: 0.5, anneal: 0.3}
    - {warmup: 0.1, ramp: 0.3, anneal: 0.45}
  rectified:
    - {warmup: 0.15, ramp: 0.45, temperature: [0.3, 0.8]}
    - {warmup: 0.0, ramp: 0.5, temperature: 0.3}
  magnitude:
    - {warmup: 0.15, ramp: [0.45, 0.6]}
    - {warmup: 0.0, ramp: 0.5}
  str:
    - {warmup: 0.15, ramp: [0.45, 0.6]}
    - {warmup: 0.0, ramp: 0.5}
  optg:
    - {warmup: 0.15, ramp: 0.45, schedule: [sigmoid, cubic]}
    - {warmup: 0.0, ramp: 0.5, schedule: sigmoid}
  feather:
    - {warmup: 0.15, ramp: 0.45}
    - {warmup: 0.15, ramp: 0.45, pruned_gradient: 0.3}
    - {warmup: 0.0, ramp: 0.5}
