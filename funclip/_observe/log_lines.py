"""One line of log a step."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import optax
from jax import Array

from funclip._base.states import states_of
from funclip._base.trees import PyTree
from funclip._observe.metrics import find_states, state_metrics
from funclip._observe.switches import interval, log


def log_grad_norm(opt_state: PyTree, *, every: int | None = None) -> None:
    """Log the last step of each clipper, if `FUNCLIP_LOG_GRAD_NORM` is on or `every` is given.

    Call it after `update`, inside or outside `jit`. When off it does nothing at all. Inside `jit`
    the variable is read when the function is traced.

    Args:
        opt_state: the state of an optimizer with a clipper in it.
        every: log each step whose number is a multiple of this. 0 is off, whatever the variable.
    """
    if not (every := log_interval("every", every)):
        return
    accumulators = states_of(optax.MultiStepsState, opt_state)
    for prefix, (path, state, guard) in find_states(opt_state).items():
        values = state_metrics(state)
        due = (state.step_count > 0) & (state.step_count % every == 0)
        # While gradients accumulate, the state still describes the step before.
        for outer, accumulator in accumulators.items():
            if path[: len(outer)] == outer:
                due &= accumulator.mini_step == 0
        if guard is not None:
            due &= guard.micro_step == 0
            values["skipped"] = guard.skip_state.skipped
        write = partial(_write, prefix.removesuffix("/"))
        if isinstance(due, jax.core.Tracer):
            send = partial(jax.debug.callback, write)
            jax.lax.cond(due, send, lambda *_: None, due, state.step_count, values)
        else:
            write(due, state.step_count, values)


def log_interval(name: str, every: int | None) -> int:
    return interval(name, every, ["FUNCLIP_LOG_GRAD_NORM"], default=1)


def log_line(rank: int, step: int, values: Mapping[str, Any], label: str = "") -> None:
    total = values["grad_norm"]
    fields = {
        "sharded": values.get("sharded_grad_norm", 0),
        "replicated": values.get("replicated_grad_norm", total),
        "total": total,
        "limit": values.get("clip_threshold"),
        "factor": values.get("clip_scale"),
        "skipped": values.get("skipped"),
    }
    words = [f"{name}={float(x):.6g}" for name, x in fields.items() if x is not None]
    log(" ".join([f"grad_norm rank={rank} step={step}", *words, *[f"of={label!r}"] * bool(label)]))


def _write(label: str, due: Array, step: Array, values: Mapping[str, Array]) -> None:
    if due.ravel()[0]:  # under vmap both branches run, and pmap keeps a copy for each device
        first = {name: x.ravel()[0] for name, x in jax.device_get(values).items()}
        log_line(jax.process_index(), int(step.ravel()[0]), first, label)
