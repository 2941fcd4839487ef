task: fashion-mnist
speedup: [2]
methods: [dense, pdp, pdp@tuned, smaller, torch-pruning]
method_args:
  pdp@tuned: {warmup: 0.25, ramp: 0.05, anneal: 0.03, score: magnitude}  # The best of tuning-speed.
