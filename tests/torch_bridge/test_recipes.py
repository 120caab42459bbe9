"""The manual's recipes for `clipped_backward`, each against what it stands in for."""

import math
import re
from pathlib import Path

import pytest
import torch
from oracles import assert_close
from peers import need
from tensors import batch, mlp

from funclip import bridge

pytestmark = pytest.mark.filterwarnings("ignore")  # the trainers have much to say about a CPU


@pytest.fixture(scope="module")
def recipes():
    need("lightning"), need("opacus")
    page = (Path(__file__).parents[2] / "docs" / "per-example.md").read_text()
    names = {"bridge": bridge, "torch": torch, "__name__": "recipes"}
    for sample in re.findall(
        r"```python\n((?:import lightning|from opacus).*?)```", page, re.DOTALL
    ):
        exec(sample, names)
    return names


def assert_only_the_limit_changes_the_weights(train):
    plain, unlimited, limited = (list(train(x).parameters()) for x in (None, math.inf, 1e-3))
    assert_close(unlimited, plain, 1e-4, 1e-6)
    assert not torch.allclose(limited[-1], plain[-1], 1e-3)


def test_the_private_recipe_takes_opacus_s_own_step(recipes):
    opacus, (x, y) = need("opacus"), (3 * batch(0, 12), torch.arange(12) % 3)
    ours, theirs = mlp(), mlp()
    settings = {"noise_multiplier": 1.1, "max_grad_norm": 1.0, "expected_batch_size": 16}
    private = opacus.optimizers.DPOptimizer(torch.optim.SGD(theirs.parameters(), 0.1), **settings)
    wrapped, plain = opacus.GradSampleModule(theirs), torch.optim.SGD(ours.parameters(), 0.1)
    for size in (12, 1, 5):
        torch.manual_seed(size)
        recipes["private_step"](ours, plain, x[:size], y[:size], *settings.values())
        torch.manual_seed(size)
        private.zero_grad()
        torch.nn.functional.cross_entropy(wrapped(x[:size]), y[:size]).backward()
        private.step()
        assert_close(list(ours.parameters()), list(theirs.parameters()), 1e-5, 1e-6)
    before = ours[0].weight.clone()
    recipes["private_step"](ours, plain, x[:0], y[:0], *settings.values())
    assert ours[0].weight.isfinite().all()
    assert not ours[0].weight.equal(before)  # an empty batch still gets its noise


@pytest.mark.parametrize("scaled", [False, True])
def test_the_lightning_recipe(recipes, scaled):
    pl = need("lightning.pytorch")

    def train(limit):
        class Model(recipes["ClippingModule"]):
            def forward(self, x):
                with torch.autocast("cpu", enabled=False):
                    return self.net(x)

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

        if limit is None:
            Model.backward = pl.LightningModule.backward
        model, rows = Model(), list(zip(batch(0, 16), torch.arange(16) % 3, strict=True))
        model.net, model.max_norm = mlp(), limit
        precision = pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
        options = {"logger": False, "enable_checkpointing": False, "plugins": [precision] * scaled}
        trainer = pl.Trainer(accelerator="cpu", max_epochs=2, accumulate_grad_batches=2, **options)
        trainer.fit(model, torch.utils.data.DataLoader(rows, 4))
        return model

    assert_only_the_limit_changes_the_weights(train)
