# As many trials for magnitude pruning as for PDP.
task: fashion-mnist
split: validation
sparsity: [0.5]
seeds: [0]
methods: [
  pdp@2:4-1, pdp@2:4-2, pdp@2:4-3,
  magnitude@2:4-1, magnitude@2:4-2, magnitude@2:4-3,
  pdp@1:4-1, pdp@1:4-2, pdp@1:4-3, pdp@1:4-4, pdp@1:4-5, pdp@1:4-6,
  magnitude@1:4-1, magnitude@1:4-2, magnitude@1:4-3, magnitude@1:4-4, magnitude@1:4-5,
  magnitude@1:4-6,
  pdp@channel-1, pdp@channel-2, pdp@channel-3,
  magnitude@channel-1, magnitude@channel-2, magnitude@channel-3,
]
method_args:
  pdp@2:4-1: {score: magnitude, pattern: "2:4", temperature: 1.0}
  pdp@2:4-2: {score: magnitude, pattern: "2:4", temperature: 3.0}
  pdp@2:4-3: {score: magnitude, pattern: "2:4", temperature: 3.0, final_temperature: 0.01, ramp: 0.2, anneal: 0.6}
  magnitude@2:4-1: {pattern: "2:4", warmup: 0.3, ramp: 0.45}
  magnitude@2:4-2: {pattern: "2:4", warmup: 0.1, ramp: 0.3}
  magnitude@2:4-3: {pattern: "2:4", warmup: 0.5, ramp: 0.3}
  pdp@1:4-1: {score: magnitude, pattern: "1:4", temperature: 0.3}
  pdp@1:4-2: {score: magnitude, pattern: "1:4", temperature: 0.1}
  pdp@1:4-3: {score: magnitude, pattern: "1:4", temperature: 0.03}
  pdp@1:4-4: {score: magnitude, pattern: "1:4", temperature: 1.0}
  pdp@1:4-5: {score: magnitude, pattern: "1:4", temperature: 1.0, anneal: 0.2}
  pdp@1:4-6: {score: magnitude, pattern: "1:4", temperature: 3.0, final_temperature: 0.01, ramp: 0.2, anneal: 0.6}
  magnitude@1:4-1: {pattern: "1:4", warmup: 0.15, ramp: 0.45}
  magnitude@1:4-2: {pattern: "1:4", warmup: 0.1, ramp: 0.3}
  magnitude@1:4-3: {pattern: "1:4", warmup: 0.15, ramp: 0.6}
  magnitude@1:4-4: {pattern: "1:4", warmup: 0.3, ramp: 0.45}
  magnitude@1:4-5: {pattern: "1:4", warmup: 0.15, ramp: 0.6, update_every: 1}
  magnitude@1:4-6: {pattern: "1:4", warmup: 0.5, ramp: 0.3}
  pdp@channel-1: {pattern: channel, ramp: 0.3, anneal: 0.1, temperature: 1.0, final_temperature: 0.1}
  pdp@channel-2: {pattern: channel, ramp: 0.1, anneal: 0.05, temperature: 1.0, final_temperature: 0.1}
  pdp@channel-3: {pattern: channel, ramp: 0.3, anneal: 0.1, temperature: 1.0, final_temperature: 0.03}
  magnitude@channel-1: {pattern: channel, warmup: 0.15, ramp: 0.45}
  magnitude@channel-2: {pattern: channel, warmup: 0.1, ramp: 0.3}
  magnitude@channel-3: {pattern: channel, warmup: 0.15, ramp: 0.6}
