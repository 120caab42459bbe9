"""The manual's recipes for `clipped_backward`. With no limit, each trains as its trainer does."""

import copy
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
    need("lightning"), need("transformers")
    page = (Path(__file__).parents[2] / "docs" / "per-example.md").read_text()
    names = {"bridge": bridge, "__name__": "recipes"}
    exec(re.findall(r"```python\n(import lightning.*?)```", page, re.DOTALL)[0], names)
    return names


def assert_only_the_limit_changes_the_weights(train):
    plain, unlimited, limited = (list(train(x).parameters()) for x in (None, math.inf, 1e-3))
    assert_close(unlimited, plain, 1e-4, 1e-6)
    assert not torch.allclose(limited[-1], plain[-1], 1e-3)


def test_the_hugging_face_recipe(recipes, tmp_path):
    hf = need("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    start = hf.BertForSequenceClassification(
        hf.BertConfig(vocab_size=9, intermediate_size=8, **sizes)
    )
    rows = [{"input_ids": x, "labels": int(x[0] % 2)} for x in torch.randint(1, 9, (16, 4))]
    options = {
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "max_grad_norm": 0,
    }
    arguments = hf.TrainingArguments(
        tmp_path, optim="sgd", learning_rate=0.1, use_cpu=True, **options
    )

    def train(limit):
        cls = recipes["ClippingTrainer"] if limit else hf.Trainer
        trainer = cls(copy.deepcopy(start), arguments, train_dataset=rows)
        # Or the plain Trainer leaves the mean over micro-batches to BERT, which doesn't take it.
        trainer.max_norm, trainer.model_accepts_loss_kwargs = limit, False
        trainer.train()
        return trainer.model

    assert_only_the_limit_changes_the_weights(train)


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
