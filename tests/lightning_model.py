"""In a module of its own, so that spawned ranks can import it."""

import lightning
import torch
from resuming import loss_at
from tensors import mlp


class Model(lightning.LightningModule):
    def __init__(self, wrap=None, fused=False):
        super().__init__()
        self.net, self.wrap, self.fused = mlp(), wrap, fused

    def training_step(self, _):
        return loss_at(lambda x: self.net(x).float(), self.global_step)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01, eps=0.1, fused=self.fused)
        return self.wrap(optimizer) if self.wrap else optimizer
