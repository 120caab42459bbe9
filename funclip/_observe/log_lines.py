"""One line of log a step."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from funclip._base.states import groups_of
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

    Notes:
        - Without `shard_specs` the whole norm counts as replicated. With several processes, each
          logs outside `jit`, and process 0 alone inside it.
    """
    if not (every := log_interval("every", every)):
        return
    for prefix, (state, guard, stale) in find_states(opt_state).items():
        due = (state.step_count > 0) & (state.step_count % every == 0)
        due = due if stale is None else due & ~stale
        groups = {prefix + label: x for label, x in groups_of(state).items()}
        lines = {prefix.removesuffix("/"): state, **groups}
        values = [state_metrics(x) for x in lines.values()]
        if guard is not None:
            values[0]["skipped"] = guard.skip_state.skipped
        write = partial(_write, list(lines))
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
        "run": values.get("run"),
    }
    words = [f"{name}={float(x):.6g}" for name, x in fields.items() if x is not None]
    log(" ".join([f"grad_norm rank={rank} step={step}", *words, *[f"of={label!r}"] * bool(label)]))


def _write(labels: list[str], due: Array, step: Array, values: list[dict[str, Array]]) -> None:
    """A state under `vmap` holds several runs. Inside `vmap`, this is called for each."""
    on_several = isinstance(step, Array) and len(step.sharding.device_set) > 1
    due, step, values = jax.tree.map(np.ravel, jax.device_get((due, step, values)))
    alike = (np.array_equal(x[1:], x[:-1], equal_nan=True) for x in jax.tree.leaves(values))
    runs = 1 if on_several and all(alike) else len(due)  # pmap keeps a copy for each device
    for run in np.flatnonzero(due[:runs]):
        for label, by_run in zip(labels, values, strict=True):
            line = {name: x[run] for name, x in by_run.items()} | ({"run": run} if runs > 1 else {})
            log_line(jax.process_index(), int(step[run]), line, label)
