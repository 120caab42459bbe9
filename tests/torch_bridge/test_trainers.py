"""In every trainer and setting: that trainer's own weights, or a refusal that names the cause.

The manual shows this table, and a test holds the two together.
"""

import re
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest
import trainer_runs as runs
from oracles import true_norm
from peers import need
from trainer_runs import PLANTED, hugging_face, lightning, sft, trainer

pytestmark = pytest.mark.filterwarnings("ignore")  # the trainers have much to say about a CPU
WAYS = "callback", "track_examples", "mixin"
YES, INDEX, ROW, ABSENT = "yes", "index", "row", "-"


class Refused(NamedTuple):
    cause: str


FLATTENED = Refused("this batch is flattened")
PAIRS = Refused("needs one row for each example, where trl")
COMPILED = Refused("Turn torch_compile off")


def weight_averaging():
    if not hasattr(need("lightning.pytorch").callbacks, "WeightAveraging"):
        pytest.skip("came with Lightning 2.6")
    return runs.with_averaging("WeightAveraging")


def of_hugging_face(**setups):
    return {name: (hugging_face, setup) for name, setup in setups.items()}


def of_lightning(**setups):
    return {name: (lightning, setup) for name, setup in setups.items()}


# A row's runs, and then what each of the WAYS does in them.
TABLE = {
    "Trainer": (of_hugging_face(trainer=trainer), YES, INDEX, YES),
    "with bitsandbytes' 8-bit and paged optimizers": (
        of_hugging_face(
            **{
                optim: partial(runs.bitsandbytes, optim)
                for optim in ("adamw_8bit", "paged_adamw_8bit", "paged_adamw_32bit", "lion_8bit")
            }
        ),
        YES,
        INDEX,
        YES,
    ),
    "with `torch_compile`": (
        of_hugging_face(
            compiled=partial(trainer, torch_compile=True, torch_compile_backend="aot_eager")
        ),
        YES,
        COMPILED,
        COMPILED,
    ),
    "SFTTrainer": (of_hugging_face(sft=sft), YES, INDEX, YES),
    "with a `compute_loss` of your own": (
        of_hugging_face(own_loss=runs.sft_with_own_loss),
        YES,
        INDEX,
        YES,
    ),
    "with experts and their load-balancing loss": (
        of_hugging_face(experts=runs.sft_with_experts),
        YES,
        INDEX,
        Refused("router_aux_loss_coef=0"),
    ),
    "with `packing`, `padding_free` or a flattening collator": (
        of_hugging_face(
            packed=partial(sft, packing=True, max_length=12),
            padding_free=partial(sft, padding_free=True, max_length=None),
            flattened=partial(trainer, collator="DataCollatorWithFlattening"),
        ),
        YES,
        FLATTENED,
        FLATTENED,
    ),
    'with `packing_strategy="wrapped"`, whose rows count as the examples': (
        of_hugging_face(
            wrapped=partial(sft, packing=True, packing_strategy="wrapped", max_length=5)
        ),
        YES,
        ROW,
        YES,
    ),
    "KTOTrainer": (of_hugging_face(kto=runs.kto), YES, ROW, PAIRS),
    "DPOTrainer, GRPOTrainer": (of_hugging_face(dpo=runs.dpo, grpo=runs.grpo), YES, PAIRS, PAIRS),
    "Lightning": (of_lightning(lightning=lambda: (runs.module()(), [])), YES, ROW, ABSENT),
    "with hooks that change gradients": (of_lightning(hooks=runs.with_hooks), YES, ROW, ABSENT),
    "with an optimizer that is replaced": (
        of_lightning(
            set_up_again=partial(runs.with_replaced_optimizer, True),
            assigned=partial(runs.with_replaced_optimizer, False),
        ),
        YES,
        ROW,
        ABSENT,
    ),
    "with manual optimization": (
        of_lightning(manual=runs.with_manual_optimization),
        YES,
        ROW,
        ABSENT,
    ),
    "with its callbacks for fine-tuning and weight averaging": (
        of_lightning(
            fine_tuning=runs.with_fine_tuning,
            swa=partial(runs.with_averaging, "StochasticWeightAveraging", 0.05, 1),
            ema=weight_averaging,
        ),
        YES,
        ROW,
        ABSENT,
    ),
}
CELLS = [
    pytest.param(train, setup, way, outcome, id=f"{name}-{way}")
    for setups, *outcomes in TABLE.values()
    for name, (train, setup) in setups.items()
    for way, outcome in zip(WAYS, outcomes, strict=True)
    if outcome != ABSENT
]


@pytest.mark.parametrize(("train", "setup", "way", "outcome"), CELLS)
def test_its_own_weights_or_a_refusal(tmp_path, train, setup, way, outcome):
    if isinstance(outcome, Refused):
        made = setup()
        weights = [p.clone() for p in made[2]["model"].parameters()]
        with pytest.raises(ValueError, match=outcome.cause):
            train(tmp_path, way, made)
        assert true_norm(runs.moves(made[2]["model"].parameters(), weights)) == 0
        return
    ours, theirs = train(tmp_path, way, setup()), train(tmp_path, "own", setup())
    assert true_norm(runs.moves(ours.moves, theirs.moves)) < 1e-3 * true_norm(theirs.moves)
    if ours.callback is not None:
        assert ours.callback.metrics()["clip_rate"] > 0.5
        assert ours.callback.history()._feed.run.is_rl() == (setup is runs.grpo)
    if way == "track_examples":
        worst = ours.callback.suspects()[0]
        passes = 1 if setup is runs.with_manual_optimization else 2
        assert ours.seen[passes * (worst.step - 1) + worst.micro_batch][worst.row]
        assert worst.index == (PLANTED if outcome == INDEX else None)


def test_the_manual_shows_this_table():
    page = (Path(__file__).parents[2] / "docs" / "trainers.md").read_text()
    shown = re.findall(r"^\| \**(.+?)\** \| (\S+) \| (\S+) \| (\S+) \|$", page, re.MULTILINE)
    assert shown[2:] == [
        (name, *("refused" if isinstance(x, Refused) else x for x in outcomes))
        for name, (_, *outcomes) in TABLE.items()
    ]
