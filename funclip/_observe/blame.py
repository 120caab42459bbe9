"""Which leaf is to blame."""

import math
from collections.abc import Mapping
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from funclip._base.checks import check_size
from funclip._base.layers import Layers
from funclip._base.order import Order
from funclip._base.states import AnyGuardState, ClipState, states_of
from funclip._base.trees import Leaves, PyTree, is_fp8_state, leaf_ids
from funclip._incidents.layers import grown
from funclip._observe.metrics import ClipperStates, find_states, is_bridge, update_ratio

Measured = Literal["grads", "updates", "params", "update_ratios"]


def leaf_norms(
    opt_state: PyTree, params: PyTree = None, *, of: Measured = "grads"
) -> dict[str, Array]:
    """Each leaf's norm on the last step, before clipping, by its path in `params`.

    The clipper must have `track_leaves=True`. If it sees only some of the leaves, as under
    `optax.masked` or `optax.partition`, call this outside `jit`. The layers of a stacked leaf
    read "blocks/w[3]". Under `guard(track_updates=True)`, `of` may ask for the norms of the
    "updates" or the "params", or for the first over the second.

    Examples:
        >>> clipper = funclip.clip_by_global_norm(1.0, track_leaves=True)
        >>> grads = {"blocks": [{"w": jnp.array([3.0, 4.0])}]}
        >>> _, state = clipper.update(grads, clipper.init(grads))
        >>> funclip.leaf_norms(state, grads)
        {'blocks/0/w': Array(5., dtype=float32)}
    """
    if of not in get_args(Measured):
        raise ValueError(f"of must be one of {get_args(Measured)}, got {of!r}.")
    if is_bridge(opt_state) and of == "grads":
        return opt_state.leaf_norms()
    if params is None:
        raise ValueError("leaf_norms needs params, whose paths name the leaves.")
    leaves = Leaves.of(params)
    names = leaves.names
    fp8 = {name for name, path in zip(names, leaves.paths, strict=True) if is_fp8_state(path)}
    if len(set(names)) < len(names):
        raise ValueError('Two leaves have the same path. Does a key contain "/"?')
    by_clipper = {
        prefix: _by_name(clipper.state, vector, names, fp8)
        for prefix, clipper in find_states(opt_state).items()
        if (vector := _kept(clipper, of)) is not None
    }
    if not by_clipper:
        more = "" if of == "grads" else ", and its guard track_updates=True"
        raise ValueError(f"No clipper keeps the leaves' norms. Pass it track_leaves=True{more}.")
    merged = {name: norm for norms in by_clipper.values() for name, norm in norms.items()}
    if len(merged) == sum(map(len, by_clipper.values())):
        return merged
    return {prefix + name: x for prefix, norms in by_clipper.items() for name, x in norms.items()}


def leaf_report(
    norms: Mapping[str, Any],
    *,
    top: int = 5,
    norm_type: float | str = 2,
    usual: Mapping[str, Any] | None = None,
) -> str:
    """The non-finite leaves, and the largest others with their shares.

    Args:
        norms: from `leaf_norms`, of either framework. Under `vmap`, each run gets a report.
        top: how many of each to name.
        norm_type: the clipper's order p. A share is one of the sum of p-th powers.
        usual: the norms of an ordinary step. The leaves that grew most then come first.

    Examples:
        >>> print(funclip.leaf_report({"bias": 3.0, "head": float("nan"), "weight": 4.0}))
        Non-finite leaves: 'head' (nan).
        Largest of 2 finite leaves:
           64.0%          4  'weight'
           36.0%          3  'bias'
    """
    check_size("top", top, 1)
    if any(map(np.ndim, norms.values())):

        def of_run(i: int, given: Any) -> Any:
            return given and {name: x[i] if np.ndim(x) else x for name, x in given.items()}

        runs = [(of_run(i, norms), of_run(i, usual)) for i in range(max(map(len, norms.values())))]
        reports = [leaf_report(x, top=top, norm_type=norm_type, usual=past) for x, past in runs]
        return "\n".join(f"Run {i}. {report}" for i, report in enumerate(reports))
    order, values = Order.parse(norm_type), {name: float(x) for name, x in norms.items()}
    finite = {name: x for name, x in values.items() if math.isfinite(x)}
    lines = [culprits(values, top)] if len(finite) < len(values) else []
    if not finite:
        return "\n".join(lines)
    sizes = np.array(list(finite.values()))
    if usual is None:
        title, scores, style = "Largest", order.shares(sizes), "{:8.1%}"
    else:
        before = np.array([float(usual.get(name, 0)) for name in finite])
        title, scores, style = "Most grown", grown(sizes, before), "{:7.3g}x"
    ranked = sorted(zip(scores, sizes, finite, strict=True), key=lambda x: (-x[0], -x[1]))[:top]
    lines += [f"{title} of {len(finite)} finite leaves:"]
    lines += [f"{style.format(score)} {size:10.4g}  {name!r}" for score, size, name in ranked]
    return "\n".join(lines)


def check_skips(opt_state: PyTree, max_consecutive_skips: int = 100, params: PyTree = None) -> None:
    """Raise a RuntimeError if a `guard` or the torch wrapper skipped this many steps in a row.

    It waits for the device, so call it outside `jit`, and as seldom as you log. Given `params`, the
    error names any weights that are NaN, and with `track_leaves=True` the gradients to blame.
    """
    check_size("max_consecutive_skips", max_consecutive_skips, 1)
    if is_bridge(opt_state):
        return opt_state._check_skips(max_consecutive_skips)
    guards = states_of(AnyGuardState, opt_state).values()
    if not guards:
        raise ValueError("There is no funclip.guard in opt_state, so no step is ever skipped.")
    for guard in guards:
        # Under pmap the state has one copy for each device.
        if (streak := int(guard.skip_state.skipped_streak.max())) >= max_consecutive_skips:
            state, weights = guard.clip_state, Leaves.of(params)
            detail = "To have the leaves named, set track_leaves=True and pass params."
            if params is not None and state.leaf_grad_norms is not None:
                detail = culprits({k: float(x.max()) for k, x in leaf_norms(state, params).items()})
            pairs = zip(weights.names, weights.values, strict=True)
            raise streak_error(streak, guard, detail, [k for k, x in pairs if jnp.isnan(x).any()])


def streak_error(streak: int, state: Any, detail: str, nan_weights: list[str]) -> RuntimeError:
    """For a guard's state or the bridge's."""
    losses, norm = getattr(state, "loss_state", None), np.max(state.clip_state.grad_norm)
    loss = "" if losses is None else f", and the last loss {np.max(losses.judged_loss):.4g}"
    if losses is not None and np.any(losses.loss_threshold < losses.judged_loss):
        detail = (
            "That is above skip_loss_above. If the data is bad for so long, drop it, or raise "
            f"max_consecutive_skips. {detail}"
        )
    if nan_weights:
        detail += f" {_nan_weights(nan_weights)}"
    return RuntimeError(
        f"The last {streak} steps were all skipped, so training has stopped moving. The last "
        f"gradient norm was {norm:.4g}{loss}. {detail}"
    )


def _nan_weights(names: list[str], top: int = 5) -> str:
    more = f" and {len(names) - top} more" if len(names) > top else ""
    return f"Weights that hold a NaN: {', '.join(map(repr, names[:top]))}{more}."


def culprits(norms: Mapping[str, float], top: int = 5) -> str:
    """One sentence, for an error: the non-finite leaves, or failing those the largest."""
    bad = [name for name, x in norms.items() if not math.isfinite(x)]
    names = bad or sorted(norms, key=lambda name: -norms[name])
    listed = ", ".join(f"{name!r} ({norms[name]:.4g})" for name in names[:top])
    more = f" and {len(bad) - top} more" if len(bad) > top else ""
    return f"{'Non-finite' if bad else 'Largest'} leaves: {listed}{more}."


def _kept(clipper: ClipperStates, of: Measured) -> Array | None:
    if of == "grads":
        return clipper.state.leaf_grad_norms
    norms = getattr(clipper.guard, "update_norms", None)
    if norms is None or norms.leaf_update_norms is None:
        return None
    pair = {"updates": norms.leaf_update_norms, "params": norms.leaf_param_norms}
    return pair[of] if of in pair else update_ratio(*pair.values())


def _by_name(state: ClipState, vector: Array, names: list[str], fp8: set[str]) -> dict[str, Array]:
    norms, runs = jnp.unstack(jnp.asarray(vector), axis=-1), jnp.ndim(state.grad_norm)
    shapes: list[Any] = [()] * len(norms)  # of each leaf's layers; None for one that is set aside
    if isinstance(state.leaf_ids, tuple | list):
        shapes = [None if ids is None else ids.shape[runs:] for ids in state.leaf_ids]
    owners = _owners(jax.tree.leaves(state.leaf_ids), shapes, names, fp8, runs)
    parts = [
        None if name in fp8 else part
        for name, shape in zip(owners, shapes, strict=False)
        if shape is not None
        for part in Layers(shape=shape).names(name)
    ]
    return {part: x for part, x in zip(parts, norms, strict=False) if part is not None}


def _owners(
    ids: list[Any], shapes: list[Any], names: list[str], fp8: set[str], runs: int
) -> list[str]:
    """The name of the leaf that each of `shapes` is of."""
    is_traced = any(isinstance(x, jax.core.Tracer) for x in ids)
    # flax's TrainState shows its optimizer all but the fp8 state.
    for shown in (names, [name for name in names if name not in fp8]):
        if len(shown) == len(shapes) and (len(names) > 1 or is_traced):
            return shown  # no need to wait for the ids
    if is_traced:
        raise ValueError("The clipper sees only some of params, so call leaf_norms outside jit.")
    wanted = np.concatenate([np.asarray(x)[(0,) * runs].ravel() for x in ids]).tolist()
    if wanted == leaf_ids([""]).tolist() and "" not in names:  # a clipper without leaves
        return []
    remaining, owners, part = iter(names), [], 0
    for shape in shapes:
        if shape is None:
            owners.append("")
            continue
        first = "[0]" * len(shape)
        owner = next((n for n in remaining if leaf_ids([n + first])[0] == wanted[part]), None)
        if owner is None:
            raise ValueError(
                "params lacks leaves that the clipper has. Pass the tree that init had."
            )
        owners.append(owner)
        part += math.prod(shape)
    return owners
