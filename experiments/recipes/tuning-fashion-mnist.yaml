task: fashion-mnist
sparsity: [0.98]
split: validation
seeds: [0]
methods: [pdp@1, pdp@2, pdp@3, rectified@1, rectified@2, rectified@3,
  magnitude@1, magnitude@2, magnitude@3, str@1, str@2, str@3,
  optg@1, optg@2, optg@3, feather@1, feather@2, feather@3]
method_args:
  pdp@1: {score: magnitude, warmup: 0.15, ramp: 0.45, anneal: 0.2}
  pdp@2: {score: magnitude, warmup: 0.0, ramp: 0.5, anneal: 0.3}
  pdp@3: {score: magnitude, warmup: 0.1, ramp: 0.3, anneal: 0.45}
  rectified@1: {warmup: 0.15, ramp: 0.45, temperature: 0.3}
  rectified@2: {warmup: 0.0, ramp: 0.5, temperature: 0.3}
  rectified@3: {warmup: 0.15, ramp: 0.45, temperature: 0.8}
  magnitude@1: {warmup: 0.15, ramp: 0.45}
  magnitude@2: {warmup: 0.0, ramp: 0.5}
  magnitude@3: {warmup: 0.15, ramp: 0.6}
  str@1: {warmup: 0.15, ramp: 0.45}
  str@2: {warmup: 0.0, ramp: 0.5}
  str@3: {warmup: 0.15, ramp: 0.6}
  optg@1: {warmup: 0.15, ramp: 0.45, schedule: sigmoid}
  optg@2: {warmup: 0.0, ramp: 0.5, schedule: sigmoid}
  optg@3: {warmup: 0.15, ramp: 0.45, schedule: cubic}
  feather@1: {warmup: 0.15, ramp: 0.45}
  feather@2: {warmup: 0.0, ramp: 0.5}
  feather@3: {warmup: 0.15, ramp: 0.45, pruned_gradient: 0.3}
