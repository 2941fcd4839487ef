"""`pdp bench`: what pruning costs. docs/performance.md explains the method."""

from pdp_lightning.experiments.methods import CALLBACKS

CONTENDERS = [*CALLBACKS, "textbook", "modelpruning"]
PARTS = ["gpt", "resnet", "resnet-strided", "layers", "threshold", "scaling", "endurance"]
