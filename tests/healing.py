"""A small run with a bad shard or too high a rate, for the tests of healing in torch."""

import torch

START, END = 120, 220
SHARD = range(START, START + 25)


class Regression(torch.nn.Module):
    """A batch is the number of its step."""

    def __init__(self, shard=(), norm=torch.nn.BatchNorm1d):
        super().__init__()
        torch.manual_seed(0)
        layers = torch.nn.Linear(8, 32), norm(32), torch.nn.GELU(), torch.nn.Linear(32, 1)
        self.net, self.shard = torch.nn.Sequential(*layers), shard

    def forward(self, labels, seed=0):
        step = int(labels[0])
        x = torch.randn(64, 9, generator=torch.Generator().manual_seed(1000 * seed + step))
        y = x[:, :8].sum(1) / 2 + x[:, 8] / 2
        x = x[:, :8] * (-3 if step in self.shard else 1)
        return {"loss": (self.net(x)[:, 0].float() - y).square().mean()}


def jumping(step):
    return 0.01 if step < START else 2.0


def held_out(model):
    with torch.no_grad():
        loss = model.eval()([0])["loss"].item()
    model.train()
    return loss
