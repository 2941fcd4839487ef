task: shakespeare
split: validation
seeds: [0]
methods: [magnitude@1, magnitude@2, magnitude@3, srste@1, srste@2, srste@3, srste@4]
method_args:
  magnitude@1: {pattern: "1:4", warmup: 0.15, ramp: 0.45}
  magnitude@2: {pattern: "1:4", warmup: 0.3, ramp: 0.45}
  magnitude@3: {pattern: "1:4", warmup: 0.1, ramp: 0.3}
  srste@1: {pattern: "1:4", warmup: 0.15, ramp: 0.45}
  srste@2: {pattern: "1:4", warmup: 0, ramp: 0}
  srste@3: {pattern: "1:4", warmup: 0.15, ramp: 0.45, decay: 2.0e-3}
  srste@4: {pattern: "1:4", warmup: 0.15, ramp: 0.45, decay: 2.0e-2}
