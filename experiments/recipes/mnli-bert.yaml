# Not run at full scale.
task: mnli
sparsity: [0.9]
methods: [dense, pdp, rectified, magnitude, str, optg, feather]
seeds: [0]
trainer: {accelerator: cuda, devices: 8, strategy: ddp, precision: bf16-mixed}
