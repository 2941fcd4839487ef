task: fashion-mnist
split: validation
sparsity: [0.98]
seeds: [0]
methods: [pdp@0.1, pdp@0.3, pdp@1]
method_args:
  pdp@0.1: {temperature: 0.1, warmup: 0.15, ramp: 0.45, anneal: 0.2}
  pdp@0.3: {temperature: 0.3, warmup: 0.15, ramp: 0.45, anneal: 0.2}
  pdp@1: {temperature: 1.0, warmup: 0.15, ramp: 0.45, anneal: 0.2}
