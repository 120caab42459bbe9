"""Which leaf is to blame."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from funclip._base.checks import check_size
from funclip._base.order import Order
from funclip._base.states import ClipState, GuardState, states_of
from funclip._base.trees import Leaves, PyTree, leaf_ids
from funclip._observe.metrics import find_states


def leaf_norms(opt_state: PyTree, params: PyTree) -> dict[str, Array]:
    """Each leaf's norm on the last step, before clipping, by its path in `params`.

    The clipper must have `track_leaves=True`. If it sees only some of the leaves, as under
    `optax.masked` or `optax.partition`, call this outside `jit`.

    Example:
        >>> clipper = funclip.clip_by_global_norm(1.0, track_leaves=True)
        >>> grads = {"blocks": [{"w": jnp.array([3.0, 4.0])}]}
        >>> _, state = clipper.update(grads, clipper.init(grads))
        >>> funclip.leaf_norms(state, grads)
        {'blocks/0/w': Array(5., dtype=float32)}
    """
    states = {k: s for k, (_, s, _) in find_states(opt_state).items() if s.leaf_ids is not None}
    if not states:
        raise ValueError("No clipper keeps the leaves' norms. Pass it track_leaves=True.")
    names = Leaves.of(params).names
    if len(set(names)) < len(names):
        raise ValueError('Two leaves have the same path. Does a key contain "/"?')
    found = {prefix: _by_name(state, names) for prefix, state in states.items()}
    merged = {name: norm for norms in found.values() for name, norm in norms.items()}
    if len(merged) == sum(map(len, found.values())):
        return merged
    return {prefix + name: x for prefix, norms in found.items() for name, x in norms.items()}


def leaf_report(norms: Mapping[str, Any], *, top: int = 5, norm_type: float | str = 2) -> str:
    """The non-finite leaves, and the largest others with their shares.

    Args:
        norms: from `leaf_norms`, of either framework.
        top: how many of each to name.
        norm_type: the clipper's order p. A share is one of the sum of p-th powers.

    Example:
        >>> print(funclip.leaf_report({"bias": 3.0, "head": float("nan"), "weight": 4.0}))
        Non-finite leaves: 'head' (nan).
        Largest of 2 finite leaves:
           64.0%          4  'weight'
           36.0%          3  'bias'
    """
    check_size("top", top, 1)
    order, values = Order.parse(norm_type), {name: float(x) for name, x in norms.items()}
    finite = {name: x for name, x in values.items() if math.isfinite(x)}
    shares = dict(zip(finite, order.shares(np.array(list(finite.values()))), strict=True))
    largest = sorted(finite, key=lambda name: (-shares[name], -finite[name]))[:top]
    lines = [culprits(values, top)] if len(finite) < len(values) else []
    lines += [f"Largest of {len(finite)} finite leaves:"] if finite else []
    lines += [f"{shares[name]:8.1%} {finite[name]:10.4g}  {name!r}" for name in largest]
    return "\n".join(lines)


def check_skips(opt_state: PyTree, max_consecutive_skips: int = 100, params: PyTree = None) -> None:
    """Raise a RuntimeError if a `guard` has skipped this many steps in a row.

    It waits for the device, so call it outside `jit`, and as seldom as you log. Given `params`, and
    a clipper with `track_leaves=True`, the error names the leaves to blame.
    """
    check_size("max_consecutive_skips", max_consecutive_skips, 1)
    guards = states_of(GuardState, opt_state).values()
    if not guards:
        raise ValueError("There is no funclip.guard in opt_state, so no step is ever skipped.")
    for guard in guards:
        # Under pmap the state has one copy for each device.
        if (streak := int(guard.skip_state.skipped_streak.max())) >= max_consecutive_skips:
            state = guard.clip_state
            detail = "To have the leaves named, set track_leaves=True and pass params."
            if params is not None and state.leaf_ids is not None:
                detail = culprits({k: float(x.max()) for k, x in leaf_norms(state, params).items()})
            raise streak_error(streak, float(state.grad_norm.max()), detail)


def streak_error(streak: int, norm: float, detail: str) -> RuntimeError:
    return RuntimeError(
        f"The last {streak} steps were all skipped, so training has stopped moving. The last "
        f"gradient norm was {norm:.4g}. {detail}"
    )


def culprits(norms: Mapping[str, float], top: int = 5) -> str:
    """One sentence, for an error: the non-finite leaves, or failing those the largest."""
    bad = [name for name, x in norms.items() if not math.isfinite(x)]
    names = bad or sorted(norms, key=lambda name: -norms[name])
    listed = ", ".join(f"{name!r} ({norms[name]:.4g})" for name in names[:top])
    more = f" and {len(bad) - top} more" if len(bad) > top else ""
    return f"{'Non-finite' if bad else 'Largest'} leaves: {listed}{more}."


def _by_name(state: ClipState, names: list[str]) -> dict[str, Array]:
    ids: Any = state.leaf_ids
    norms = jnp.unstack(jnp.asarray(state.leaf_grad_norms), axis=-1)
    if len(norms) == len(names) and (len(names) > 1 or isinstance(ids, jax.core.Tracer)):
        return dict(zip(names, norms, strict=True))  # no need to wait for the ids
    if isinstance(ids, jax.core.Tracer):
        raise ValueError("The clipper sees only some of params, so call leaf_norms outside jit.")
    wanted = np.asarray(ids).reshape(-1, len(norms))[0].tolist()
    remaining = zip(names, leaf_ids(names).tolist(), strict=True)
    chosen = [next((name for name, id_ in remaining if id_ == w), None) for w in wanted]
    if chosen == [None] and wanted == leaf_ids([""]).tolist():  # a clipper without leaves
        return {}
    if None in chosen:
        raise ValueError("params lacks leaves that the clipper has. Pass the tree that init had.")
    return dict(zip(map(str, chosen), norms, strict=True))
