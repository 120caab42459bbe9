"""A JAX state as plain tensors by name, which `torch.load(weights_only=True)` accepts."""

import io
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import torch
from jax import Array
from torch import Tensor

from funclip._base.damage import find_damage
from funclip._base.trees import PyTree, leaf_ids
from funclip.bridge._grads.parameters import without_wrappers
from funclip.bridge._xla.calls import running_on, to_jax, to_torch
from funclip.bridge._xla.routes import HOST

_KEYS = {
    1: {"format", "state"},
    2: {"format", "state", "name_ids"},
    4: {"format", "state", "name_ids", "norm_type"},
}
_NORM_HISTORIES = "rule_state", "clip_state/rule_state", "skip_state/skip_rule_state"
_ADVICE = "To keep what fits and start the rest anew, pass restart_on_mismatch=True."


def save(
    state: PyTree, device: torch.device, norm_type: float, names: Sequence[str] | None = None
) -> dict[str, Any]:
    """`names` are those of the leaves, if the state has entries for each and they have names."""
    with running_on(device, float64=True):
        named = _named(state)
        tensors = to_torch(list(map(_raw, named.values())), device)
    fields = dict(zip(named, tensors, strict=True))
    saved = {"state": fields, "name_ids": _ids(names or []), "norm_type": norm_type}
    number = 4 if _histories_of_norms(fields) else 1 if names is None else 2
    return {"format": number} | {key: x for key, x in saved.items() if key in _KEYS[number]}


def load(
    saved: Any,
    like: PyTree,
    device: torch.device,
    norm_type: float,
    float64: bool,
    restart: bool,
    names: Sequence[str] | None,
    by_leaf: Mapping[str, Sequence[int]],
) -> PyTree:
    """The saved state in the shape of `like`, or an error that says how the two differ.

    Args:
        float64: a float32 entry of `like` turns float64 at its next step anyway.
        restart: keep `like`'s own value for each field that doesn't fit.
        by_leaf: the paths under which arrays have entries for `names`, along their last axis, and
            for which of the names.
    """
    _check_form(saved)
    tensors, wanted = dict(saved["state"]), save(like, device, norm_type)["state"]
    faults: dict[str, str] = {}
    if odd := set(tensors) ^ set(wanted):
        faults |= dict.fromkeys(
            map(_field, odd),
            f"The state is of another clipper: it lacks {sorted(odd & set(wanted))} and has "
            f"{sorted(odd & set(tensors))} besides.",
        )
    if saved.get("norm_type", norm_type) != norm_type:
        faults |= dict.fromkeys(
            _histories_of_norms(wanted),
            f"The state's history is of norms of norm_type {saved['norm_type']}, not {norm_type}.",
        )
    has_names = len(saved.get("name_ids", ())) > 0
    for name in (name for name in wanted if name in tensors):
        model = wanted[name]
        fitting = [model, model.double()] if float64 and model.dtype == torch.float32 else [model]
        if _describe(tensors[name]) not in map(_describe, fitting):
            faults[_field(name)] = (
                f"The state doesn't fit: {name!r} is {_describe(tensors[name])}, where this "
                f"clipper has {_describe(model)}."
            )
        elif names and has_names and model.ndim and (parts := _parts(name, by_leaf)):
            if (order := _order(saved["name_ids"].tolist(), names)) is None:
                faults[_field(name)] = "The state's entries are for parameters of other names."
            elif model.shape[-1] == len(parts):
                tensors[name] = tensors[name][..., torch.tensor(order)[parts].argsort().argsort()]
    if faults and not restart:
        raise ValueError(f"{next(iter(faults.values()))} {_ADVICE}")
    if faults:
        warnings.warn(
            f"These don't fit this clipper, and start anew: {sorted(faults)}.", stacklevel=4
        )
    with running_on(HOST, float64=True):
        leaves = [
            _to_array((wanted if _field(name) in faults else tensors)[name], old)
            for name, old in _named(like).items()
        ]
        state = jax.tree.unflatten(jax.tree.structure(like), leaves)
        if damage := find_damage(state, like):
            raise ValueError(f"The state is damaged: {damage}.")
    return state


def to_bytes(saved: dict[str, Any]) -> bytes:
    torch.save(saved, file := io.BytesIO())
    return file.getvalue()


def from_bytes(packed: Any) -> dict[str, Any]:
    try:
        return torch.load(io.BytesIO(packed), map_location=HOST, weights_only=True)
    except Exception as error:  # torch raises half a dozen kinds
        raise ValueError(f"The clipper's state is damaged: {error}") from error


def _check_form(saved: Any) -> None:
    if not isinstance(saved, Mapping) or not _KEYS[1] <= set(saved):
        raise ValueError('This is not the state_dict of a funclip clipper: {"format", "state"}.')
    number, state, ids = saved["format"], saved["state"], saved.get("name_ids", _ids([]))
    if type(number) is not int or set(saved) != _KEYS.get(number):
        raise ValueError(f"The state has format {number!r}, with {list(saved)}. We read {_KEYS}.")
    if not (isinstance(state, Mapping) and all(isinstance(name, str) for name in state)):
        raise ValueError('The state is damaged: "state" must be a dict of tensors by name.')
    if not (_is_readable(ids) and ids.ndim == 1):
        raise ValueError('The state is damaged: "name_ids" must be a vector.')
    if not isinstance(saved.get("norm_type", 2.0), int | float):
        raise ValueError('The state is damaged: "norm_type" must be a number.')


def _histories_of_norms(tensors: Mapping[str, Tensor]) -> set[str]:
    """Their fields. A schedule has only a count."""
    floats = [name for name, x in tensors.items() if x.is_floating_point()]
    return {_field(name) for name in floats if name.startswith(_NORM_HISTORIES)}


def _is_readable(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_meta


def _ids(names: Sequence[str]) -> Tensor:
    return torch.from_numpy(leaf_ids([without_wrappers(name) for name in names])).long()


def _order(saved: list[int], names: Sequence[str]) -> list[int] | None:
    """Where each name's entry was, or None if they are other names."""
    now, places = _ids(names).tolist(), {id_: i for i, id_ in enumerate(saved)}
    if now == saved:
        return list(range(len(now)))
    return [places[id_] for id_ in now] if sorted(places) == sorted(now) else None


def _parts(name: str, by_leaf: Mapping[str, Sequence[int]]) -> list[int]:
    path = name.removeprefix("clip_state/") + "/"
    return next((list(parts) for under, parts in by_leaf.items() if path.startswith(under)), [])


def _field(name: str) -> str:
    """The field of our states that a path lies in. One field fits whole, or not at all."""
    parts = name.split("/")
    depth = 2 if parts[0] in ("clip_state", "skip_state", "loss_state") else 1
    return "/".join(parts[:depth])


def _named(state: PyTree) -> dict[str, Array]:
    paths = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in paths}


def _describe(value: object) -> str:
    return f"{value.dtype} {tuple(value.shape)}" if _is_readable(value) else type(value).__name__


def _is_key(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _raw(x: Array) -> Array:
    return jax.random.key_data(x) if _is_key(x) else x


def _to_array(tensor: Tensor, like: Array) -> Array:
    raw = jnp.asarray(to_jax(tensor.to(HOST, copy=True), HOST))
    return jax.random.wrap_key_data(raw, impl=jax.random.key_impl(like)) if _is_key(like) else raw
