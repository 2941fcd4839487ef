task: fashion-mnist
speedup: [2]
methods: [dense, pdp, smaller, torch-pruning]
