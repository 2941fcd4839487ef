task: shakespeare
split: validation
seeds: [0]
methods: [magnitude@1:4, srste@1:4]
method_args:
  magnitude@1:4: {pattern: "1:4"}
  srste@1:4: {pattern: "1:4"}
tune:
  magnitude@1:4:
    - {warmup: [0.15, 0.3], ramp: 0.45}
    - {warmup: 0.1, ramp: 0.3}
  srste@1:4:
    - {warmup: 0, ramp: 0}
    - {warmup: 0.15, ramp: 0.45}
    - {warmup: 0.15, ramp: 0.45, decay: [2.0e-3, 2.0e-2]}
