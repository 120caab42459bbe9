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
from funclip._incidents.layers import blame, grown, listing, ranked
from funclip._observe.metrics import ClipperStates, find_states, update_ratio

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
    clippers = find_states(opt_state)
    if params is None:
        raise ValueError("leaf_norms needs params, whose paths name the leaves.")
    leaves = Leaves.of(params)
    names = leaves.names
    fp8 = {name for name, path in zip(names, leaves.paths, strict=True) if is_fp8_state(path)}
    if len(set(names)) < len(names):
        raise ValueError('Two leaves have the same path. Does a key contain "/"?')
    by_clipper = {
        prefix: _by_name(clipper.state, vector, names, fp8)
        for prefix, clipper in clippers.items()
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
        Not finite: 'head'.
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
    order = Order.parse(norm_type)
    names = list(norms)
    sizes = np.array([float(x) for x in norms.values()])
    is_finite = np.isfinite(sizes)
    scores = sizes.copy()
    if usual is None:
        title, style = "Largest", "{:8.1%}"
        scores[is_finite] = order.shares(sizes[is_finite]) if is_finite.any() else 0
    else:
        title, style = "Most grown", "{:7.3g}x"
        scores = grown(sizes, np.nan_to_num([float(usual.get(x, 0)) for x in names], posinf=0))
    ranking = ranked(names, sizes if usual is None else scores)
    bad = [names[i] for i in ranking if not is_finite[i]]
    lines = [f"Not finite: {listing(bad, top)}."] if bad else []
    if finite := ranking[len(bad) :]:
        lines.append(f"{title} of {len(finite)} finite leaves:")
        lines += [f"{style.format(scores[i])} {sizes[i]:10.4g}  {names[i]!r}" for i in finite[:top]]
    return "\n".join(lines)


def check_skips(opt_state: PyTree, max_consecutive_skips: int = 100, params: PyTree = None) -> None:
    """Raise a RuntimeError if a `guard` skipped this many steps in a row.

    It waits for the device, so call it outside `jit`, and as seldom as you log. Given `params`, the
    error names the weights that aren't finite, and with `track_leaves=True` the gradients to blame.
    """
    check_size("max_consecutive_skips", max_consecutive_skips, 1)
    guards = states_of(AnyGuardState, opt_state).values()
    if not guards:
        raise ValueError("opt_state has no funclip.guard. torch's wrapper checks by itself.")
    for guard in guards:
        # Under pmap the state has one copy for each device.
        if (streak := int(guard.skip_state.skipped_streak.max())) >= max_consecutive_skips:
            state, weights = guard.clip_state, Leaves.of(params)
            detail = "To have the leaves named, set track_leaves=True and pass params."
            if params is not None and state.leaf_grad_norms is not None:
                norms = leaf_norms(state, params)
                detail = blame(list(norms), np.array([x.max() for x in norms.values()])).sentence
            pairs = zip(weights.names, weights.values, strict=True)
            raise streak_error(
                streak, guard, detail, [k for k, x in pairs if not jnp.isfinite(x).all()]
            )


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
        detail += f" Weights that are not finite: {listing(nan_weights)}."
    return RuntimeError(
        f"The last {streak} steps were all skipped, so training has stopped moving. The last "
        f"gradient norm was {norm:.4g}{loss}. {detail}"
    )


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
