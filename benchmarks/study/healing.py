"""What healing wins back of what a fault cost, and whether it names the right cause."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import peft
import torch
import transformers
from jax import Array, random
from tables import Row, print_table

import funclip
from funclip import bridge
from study import faults, finetune

SEEDS = range(20, 23)  # the policy was chosen on others
STEPS, LORA_STEPS = 1500, 200
BOLDER = 4  # under a decay, the models do better at this multiple of their rates


@partial(
    jax.tree_util.register_dataclass,
    meta_fields=[],
    data_fields=["shard", "rate_factor", "ramp"],
    drop_fields=["name", "cause"],
)
@dataclass(frozen=True)
class Fault:
    """It begins two fifths into the run. Its `shard` and its `ramp` last that share of it."""

    name: str = ""
    cause: str | None = None
    shard: float = 0.0
    rate_factor: float = 1.0
    ramp: float = 1e-9

    def is_bad(self, progress: Any) -> Any:
        return (progress >= 0.4) & (progress < 0.4 + self.shard)

    def rate(self, progress: Any) -> Any:
        """A warm-up, a linear decay, and the fault."""
        usual = jnp.minimum(progress / 0.03 + 0.05, 1) * (1 - 0.9 * progress)
        return usual * self.rate_factor ** jnp.clip((progress - 0.4) / self.ramp, 0, 1)


HEALTHY = Fault("Healthy")
FAULTS = [
    HEALTHY,
    Fault("A short shard", "data", shard=0.02),
    Fault("A long shard", "data", shard=0.07),
    Fault("The rate jumps 10-fold", "steps", rate_factor=10.0),
    Fault("The rate jumps 50-fold", "steps", rate_factor=50.0),
    Fault("The rate creeps up 50-fold", "steps", rate_factor=50.0, ramp=0.2),
    Fault("The data changes for good", "data", shard=1.0),
]


class Outcome(NamedTuple):
    loss: float  # at the end, on fresh batches
    causes: list[str | None]  # of each trial


Task = Callable[[Fault, int, bool], Outcome]


def _causes(history: funclip.History) -> list[str | None]:
    rows = [row for row in history if row.get("trial_first_step", 0) > 0]
    return [
        "data" if x["trial_last_bad_step"] else "steps" if x["trial_went_back"] else None
        for x in rows
    ]


@cache
def _program(model: faults.Model, spoil: Any) -> tuple[Any, Any, Any]:
    def optimizer(fault: Fault) -> optax.GradientTransformation:
        inner = model.optimizer(lambda count: BOLDER * model.rate * fault.rate(count / STEPS))
        return funclip.stabilize(funclip.Healer.wrap(inner))

    def loss_of(params: Any, key: Array, is_bad: Array) -> Array:
        keys = random.split(key)
        batch = model.batch(keys[0])
        batch = optax.tree.where(is_bad, spoil(batch, keys[1]), batch)
        return model.loss(params, batch, jnp.array(False))

    def step(params: Any, state: Any, fault: Fault, key: Array, number: Array) -> Any:
        key = random.fold_in(key, number)
        loss, grads = jax.value_and_grad(loss_of)(params, key, fault.is_bad(number / STEPS))
        updates, state = optimizer(fault).update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    def final_loss(params: Any, fault: Fault) -> Array:
        keys = random.split(random.key(4321), 64)
        return jax.lax.map(lambda key: loss_of(params, key, fault.is_bad(1.0)), keys).mean()

    return optimizer(HEALTHY).init, jax.jit(step), jax.jit(final_loss)


def _small(model: faults.Model, spoil: Any, fault: Fault, seed: int, heal: bool) -> Outcome:
    init, step, final_loss = _program(model, spoil)
    first, key = random.split(random.key(seed))
    params = model.init(first)
    state = init(params)
    healer = funclip.Healer(step)
    history = funclip.History()
    for number in range(STEPS):
        params, state, _ = (healer if heal else step)(params, state, fault, key, number)
        if "trial_first_step" in healer.metrics():
            history.record(healer.metrics())
    return Outcome(float(final_loss(params, fault)), _causes(history))


def _lora(fault: Fault, seed: int, heal: bool) -> Outcome:
    """On distilgpt2, whose head is cut down to the tokens of the text, for time."""
    torch.manual_seed(seed)
    text, _ = finetune.passages(finetune.GPT2, 24, 200)
    known, labels = text.unique(return_inverse=True)
    base = transformers.AutoModel.from_pretrained(finetune.GPT2, dtype=torch.float32)
    head = base.wte.weight[known].detach()
    config = peft.LoraConfig(fan_in_fan_out=True)
    model = peft.get_peft_model(base, config).train()
    inner = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    optimizer = bridge.stabilize(inner, model=model, heal=heal)

    def loss_of(rows: torch.Tensor, progress: float) -> torch.Tensor:
        rows = (rows + 1) % len(known) if fault.is_bad(progress) else rows  # another tokenizer
        logits = model(known[rows[:, :-1]]).last_hidden_state @ head.T
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())

    training = labels[torch.arange(len(labels)) % 5 > 0]
    for number, rows in enumerate(torch.randint(len(training), (LORA_STEPS, 4))):
        optimizer.param_groups[0]["lr"] = 2e-3 * float(fault.rate(number / LORA_STEPS))
        optimizer.zero_grad()
        loss = loss_of(training[rows], number / LORA_STEPS)
        loss.backward()
        optimizer.step(value=loss)
    with torch.no_grad():
        model.eval()
        return Outcome(float(loss_of(labels[::5], 1.0)), _causes(optimizer.history()))


SMALL: dict[str, Task] = {
    "Text": partial(_small, faults.TEXT, faults.retokenized),
    "Table": partial(_small, faults.TABLE, faults.shuffled_targets),
    "Digits, SGD": partial(_small, faults.DIGITS_BY_SGD, faults.shifted_labels),
}


def rows_of(name: str, task: Task, planted: Iterable[Fault], seeds: range) -> Iterable[Row]:
    """The first fault is HEALTHY."""
    clean: Any = np.nan
    for fault in planted:
        alone = np.mean([task(fault, seed, False).loss for seed in seeds])
        outcomes = [task(fault, seed, True) for seed in seeds]
        healed = np.mean([x.loss for x in outcomes])
        clean = alone if fault is HEALTHY else clean
        causes = [cause for x in outcomes for cause in x.causes]
        right = sum(cause == fault.cause for cause in causes)
        undecided = causes.count(None) if fault.cause else 0
        yield {
            "Task": name,
            "Fault": fault.name,
            "Left alone": f"{alone:.4g}",
            "Healed": f"{healed:.4g}",
            "Won back": f"{(alone - healed) / (alone - clean):.0%}"
            if fault.cause == "steps"
            else "",
            "Right, undecided, wrong": f"{right}, {undecided}, {len(causes) - right - undecided}",
        }


def trial() -> None:
    logging.getLogger("funclip").setLevel(logging.ERROR)
    print_table([row for name, x in SMALL.items() for row in rows_of(name, x, FAULTS, SEEDS)])


def trial_on_lora() -> None:
    logging.getLogger("funclip").setLevel(logging.ERROR)
    planted = [FAULTS[n] for n in (0, 2, 4, 5)]
    print_table(list(rows_of("LoRA", _lora, planted, SEEDS)))
