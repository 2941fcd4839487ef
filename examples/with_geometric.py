"""Prunes a graph network from PyTorch Geometric, whose linear layers are its own class."""

import lightning as L
import torch
from common import QUIET, check
from torch_geometric.data import Data
from torch_geometric.datasets import KarateClub
from torch_geometric.loader import DataLoader
from torch_geometric.nn.models import GraphSAGE

from pdp_lightning import PDPCallback


class NodeClassifier(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = GraphSAGE(34, 32, num_layers=2, out_channels=4)

    def training_step(self, graph: Data) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self.network(graph.x, graph.edge_index), graph.y)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


pruning = PDPCallback(0.8)
trainer = L.Trainer(max_epochs=40, callbacks=[pruning], **QUIET)
trainer.fit(NodeClassifier(), DataLoader(KarateClub()))
trainer.save_checkpoint("geometric.ckpt")

check("PyTorch Geometric", NodeClassifier.load_from_checkpoint("geometric.ckpt"), pruning)
