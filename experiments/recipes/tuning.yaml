task: fashion-mnist
split: validation
sparsity: [0.98]
seeds: [0]
methods: [pdp@2, rectified@2, feather@2, magnitude@2, str@2, optg@2, pdp@1, rectified@1, feather@1, magnitude@1, str@1, optg@1]
method_args:
  pdp@1: {warmup: 0.15, ramp: 0.45, anneal: 0.2}
  pdp@2: {warmup: 0.0, ramp: 0.5, anneal: 0.3}
  rectified@1: {warmup: 0.15, ramp: 0.45}
  rectified@2: {warmup: 0.0, ramp: 0.5}
  magnitude@1: {warmup: 0.15, ramp: 0.45}
  magnitude@2: {warmup: 0.0, ramp: 0.5}
  str@1: {warmup: 0.15, ramp: 0.45}
  str@2: {warmup: 0.0, ramp: 0.5}
  optg@1: {warmup: 0.15, ramp: 0.45}
  optg@2: {warmup: 0.0, ramp: 0.5}
  feather@1: {warmup: 0.15, ramp: 0.45}
  feather@2: {warmup: 0.0, ramp: 0.5}
