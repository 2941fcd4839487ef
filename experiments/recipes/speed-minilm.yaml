# The recipe minilm has the dense runs.
task: minilm
speedup: [3.2]
int8: true
methods: [pdp, pdp@soft, smaller, torch-pruning]
method_args:
  pdp@soft: {refit: false, allocation: global}
  smaller: {round_to: 16}
  torch-pruning: {round_to: 16}
