# Not run at full scale.
task: imagenet
task_args: {model: resnet18}
sparsity: [0.855]
methods: [dense, pdp, rectified, magnitude, str, optg, feather]
seeds: [0]
trainer: {accelerator: cuda, devices: 8, strategy: ddp, precision: bf16-mixed}
