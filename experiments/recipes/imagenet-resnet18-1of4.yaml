# Not run at full scale.
task: imagenet
task_args: {model: resnet18}
sparsity: [0.75]
methods: [dense, pdp@1:4, magnitude@1:4]
method_args:
  pdp@1:4: {pattern: "1:4"}
  magnitude@1:4: {pattern: "1:4"}
seeds: [0]
trainer: {accelerator: cuda, devices: 8, strategy: ddp, precision: bf16-mixed}
