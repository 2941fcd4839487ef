task: sst2
sparsity: [0.9]
methods: [dense, pdp, magnitude, str, optg, feather]
seeds: [0]
