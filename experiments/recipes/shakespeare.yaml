task: shakespeare
sparsity: [0.75, 0.9]
methods: [all]
