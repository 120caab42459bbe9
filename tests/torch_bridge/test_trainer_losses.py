"""The mixin trains on the trainer's own loss, and a suspect has the right index or none."""

import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import trainer_runs as runs
from hypothesis import given
from hypothesis import strategies as st
from oracles import assert_close, true_norm
from peers import need
from suspects import padded
from torch.nn import functional as F
from trainer_runs import PLANTED, hugging_face

pytestmark = pytest.mark.filterwarnings("ignore")  # the trainers have much to say about a CPU
WEIGHT = torch.tensor([0.5, 1.0, 4.0], dtype=torch.float64)


def focal(scores, labels):
    each = F.cross_entropy(scores.mT, labels, reduction="none")
    return ((1 - (-each).exp()) ** 2 * each).mean()


def masked_by_hand(scores, labels):
    each = F.cross_entropy(scores.flatten(0, 1), labels.flatten(), reduction="none")
    return each.sum() / (labels >= 0).sum()


LOSSES = {
    "cross-entropy": lambda x, y: F.cross_entropy(x.mT, y),
    "class weights": lambda x, y: F.cross_entropy(x.mT, y, WEIGHT, label_smoothing=0.1),
    "module": lambda x, y: torch.nn.NLLLoss(WEIGHT)(x.log_softmax(2).mT, y),
    "probabilities": lambda x, y: F.cross_entropy(x.mT, x.detach().flip(2).softmax(2).mT),
    "huber": lambda x, y: F.huber_loss(x[..., 0], y.clamp(min=0).double()),
    "binary": lambda x, y: F.binary_cross_entropy_with_logits(x[..., 0], (y > 0).double()),
    "focal": focal,
    "masked by hand": masked_by_hand,
    "a mean": lambda x, y: torch.mean(x.exp()),
}


def split(loss_of, scores, labels):
    with need("funclip.bridge._per_example.splitting").LossTerms() as terms:
        loss = loss_of(scores, labels)
    return loss, terms.split(loss, len(scores))


@pytest.mark.parametrize("name", LOSSES)
@given(st.integers(1, 5), st.integers(1, 4), st.sampled_from([1, 0.125, 7]), st.integers(0, 99))
def test_each_example_gets_the_loss_that_it_would_have_alone(name, size, length, factor, seed):
    generator, loss_of = torch.Generator().manual_seed(seed), LOSSES[name]
    scores = torch.randn(size, length, 3, generator=generator).double().requires_grad_()
    labels = torch.randint(3, (size, length), generator=generator)
    labels[:, 1:][torch.rand(size, length - 1, generator=generator) < 0.4] = -100
    loss, (losses, weights) = split(lambda *x: factor * loss_of(*x), scores, labels)
    assert_close(loss, factor * loss_of(scores, labels), 1e-6)
    assert_close(losses, [loss_of(scores[[i]], labels[[i]]) for i in range(size)], 1e-6)
    ours = torch.autograd.grad(losses, scores, torch.from_numpy(weights))
    assert_close(ours, torch.autograd.grad(factor * loss_of(scores, labels), scores), 1e-6, 1e-9)


@pytest.mark.parametrize(
    ("loss_of", "cause"),
    [
        (lambda x, y: F.cross_entropy(x, y) + 1e-30 * x.sum(), "a part of it"),
        (lambda x, y: F.cross_entropy(x, y) + x.square().mean(), "made of 2 means"),
        (lambda x, y: F.cross_entropy(x, y).sqrt(), "not linear"),
        (lambda x, y: F.cross_entropy(x[1:], y[1:]), "not those of 4 examples"),
    ],
)
def test_a_loss_that_is_no_sum_over_examples_is_refused(loss_of, cause):
    scores = torch.randn(4, 3, dtype=torch.bfloat16, requires_grad=True)
    with pytest.raises(ValueError, match=cause):
        split(loss_of, scores, torch.arange(4) % 3)


def with_loss_function(make):
    def loss_of(outputs, labels, num_items_in_batch):
        total = F.cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:], reduction="sum")
        return -total / num_items_in_batch

    cls, config, parts, settings = make()
    return cls, config, parts | {"compute_loss_func": loss_of}, settings


def with_dropout_and_checkpoints():
    model = runs.marked_model()
    model.model.layers[0].self_attn.attention_dropout = 0.3
    options = {"gradient_checkpointing_kwargs": {"use_reentrant": False}}
    return runs.sft(model, gradient_checkpointing=True, **options)


SETUPS = {
    "compute_loss_func": lambda: with_loss_function(runs.trainer),
    "compute_loss_func in TRL": lambda: with_loss_function(runs.sft),
    "smoothing in TRL": lambda: runs.sft(label_smoothing_factor=0.2),
    "checkpoints": with_dropout_and_checkpoints,
}


@pytest.mark.parametrize("name", SETUPS)
def test_the_weights_are_the_trainer_s_own(tmp_path, name):
    ours, theirs = (hugging_face(tmp_path, way, SETUPS[name]()) for way in ("mixin", "own"))
    assert true_norm(runs.moves(ours.moves, theirs.moves)) < 1e-4 * true_norm(theirs.moves)


def test_two_ranks_have_the_trainer_s_own_weights_and_name_the_row(tmp_path):
    need("trl")
    script = Path(__file__).parents[1] / "trainer_ranks.py"
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    subprocess.run([sys.executable, *launch.split(), script, tmp_path], check=True, timeout=600)


def test_a_trainer_that_passes_the_mixin_by_is_refused(tmp_path):
    cls, *rest = runs.trainer()
    with pytest.raises(TypeError, match="ahead of the trainer"):
        type("Wrong", (cls, need("funclip.bridge.huggingface").PerExampleClipping), {})

    class OwnBackward(cls):
        def training_step(self, model, inputs, _):
            (loss := model(**inputs).loss).backward()
            return loss.detach()

    with pytest.raises(RuntimeError, match="passed PerExampleClipping by"):
        hugging_face(tmp_path, "mixin", (OwnBackward, *rest))


@pytest.mark.parametrize("way", ["mixin", "track_examples"])
def test_a_collator_of_one_s_own_may_not_flatten(tmp_path, way):
    cls, config, parts, settings = runs.trainer(collator="DataCollatorWithFlattening")
    flatten = parts["data_collator"]
    parts["data_collator"] = lambda rows: flatten(rows)
    with pytest.raises(ValueError, match="batch is flattened"):
        hugging_face(tmp_path, way, (cls, config, parts, settings))


def shuffling_its_data(cls):
    class Shuffling(cls):
        def __init__(self, train_dataset, **parts):
            super().__init__(train_dataset=train_dataset.shuffle(0), **parts)

    return Shuffling


def flipping_its_batch(cls):
    class Flipping(cls):
        def compute_loss(self, model, inputs, **options):
            flipped = {key: x.flip(0) for key, x in inputs.items()}
            return super().compute_loss(model, flipped, **options)

    return Flipping


@pytest.mark.parametrize("subclass", [shuffling_its_data, flipping_its_batch])
def test_a_trainer_that_may_move_rows_gives_no_index(tmp_path, subclass):
    cls, *rest = runs.trainer()
    run = hugging_face(tmp_path, "track_examples", (subclass(cls), *rest))
    worst = run.callback.suspects()[0]
    assert run.seen[2 * (worst.step - 1) + worst.micro_batch][worst.row]
    assert {x.index for x in run.callback.suspects(100)} == {None}


def with_masks(rows):
    return padded([{**x, "attention_mask": [1] * len(x["labels"])} for x in rows])


def padding_on_the_left(rows):
    batch = with_masks([{key: x[::-1] for key, x in row.items()} for row in rows])
    return {key: x.flip(1) for key, x in batch.items()}


def reversing_rows_of_one_length(rows):
    rows.reverse()
    return with_masks([{key: x[:4] for key, x in row.items()} for row in rows])


@pytest.mark.parametrize(
    ("collator", "index"),
    [(with_masks, PLANTED), (padding_on_the_left, PLANTED), (reversing_rows_of_one_length, None)],
)
def test_a_collator_of_one_s_own_must_show_that_it_keeps_the_order(tmp_path, collator, index):
    cls, config, parts, settings = runs.trainer()
    setup = cls, config, parts | {"data_collator": collator}, settings
    worst = hugging_face(tmp_path, "track_examples", setup).callback.suspects()[0]
    assert (worst.index, worst.ratio > 10, math.isfinite(worst.ratio)) == (index, True, True)


def test_under_any_trl_the_index_is_not_one_of_the_user_s_own_table(tmp_path):
    cls, config, parts, settings = runs.sft()
    parts["train_dataset"] = parts["train_dataset"].select(range(23, -1, -1))
    run = hugging_face(tmp_path, "track_examples", (cls, config, parts, settings))
    assert run.callback.suspects()[0].index in (23 - PLANTED, None)
