task: fashion-mnist
sparsity: [0.9, 0.95, 0.98]
methods: [all]
