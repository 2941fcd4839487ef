# Not run at full scale.
task: openwebtext
sparsity: [0.75]
methods: [dense, pdp, rectified, magnitude, str, optg, feather]
seeds: [0]
trainer:
  accelerator: cuda
  devices: 8
  strategy: ddp
  precision: bf16-mixed
  accumulate_grad_batches: 8
