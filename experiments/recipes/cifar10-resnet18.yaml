# Not run at full scale.
task: cifar10
sparsity: [0.9, 0.95, 0.98]
methods: [dense, pdp, rectified, magnitude, str, optg, feather]
trainer: {accelerator: cuda, devices: 2, strategy: ddp, precision: bf16-mixed}
