# Not run at full scale.
task: imagenet
task_args: {model: mobilenet-v1, epochs: 200, weight_decay: 3.0e-5}
sparsity: [0.866]
methods: [dense, pdp, rectified, magnitude, str, optg, feather]
seeds: [0]
trainer: {accelerator: cuda, devices: 8, strategy: ddp, precision: bf16-mixed}
