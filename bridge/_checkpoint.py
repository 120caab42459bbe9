"""A JAX state as plain tensors by name, which `torch.load(weights_only=True)` accepts."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array

from funclip._base.damage import find_damage
from funclip._base.trees import PyTree
from funclip.bridge._memory.crossing import HOST, running_on, to_jax, to_torch

FORMAT = 1


def save(state: PyTree, device: torch.device) -> dict[str, Any]:
    with running_on(device, x64=True):
        named = _named(state)
        tensors = to_torch(list(map(_raw, named.values())), device)
    return {"format": FORMAT, "state": dict(zip(named, tensors, strict=True))}


def load(saved: object, like: PyTree, device: torch.device, wide: bool) -> PyTree:
    """The saved state in the shape of `like`, or an error that says how the two differ.

    If the gradients are `wide`, a float32 entry of `like` turns float64 at its next step anyway.
    """
    if not isinstance(saved, Mapping) or set(saved) != {"format", "state"}:
        raise ValueError('This is not the state_dict of a funclip clipper: {"format", "state"}.')
    if saved["format"] != FORMAT:
        raise ValueError(f"The state has format {saved['format']!r}, and we read format {FORMAT}.")
    tensors, wanted = saved["state"], save(like, device)["state"]
    if set(tensors) != set(wanted):
        raise ValueError(
            f"The state is of another clipper: it lacks {sorted(set(wanted) - set(tensors))}"
            f" and has {sorted(set(tensors) - set(wanted))} besides."
        )
    for name, model in wanted.items():
        fitting = [model, model.double()] if wide and model.dtype == torch.float32 else [model]
        if _describe(tensors[name]) not in map(_describe, fitting):
            raise ValueError(
                f"The state doesn't fit: {name!r} is {_describe(tensors[name])}, where this "
                f"clipper has {_describe(model)}."
            )
    leaves = []
    with running_on(HOST, x64=True):
        for name, old in _named(like).items():
            new = jnp.asarray(to_jax(tensors[name].to(HOST, copy=True), HOST))
            leaves.append(
                jax.random.wrap_key_data(new, impl=jax.random.key_impl(old))
                if _is_key(old)
                else new
            )
        state = jax.tree.unflatten(jax.tree.structure(like), leaves)
        if damage := find_damage(state, like):
            raise ValueError(f"The state is damaged: {damage}.")
    return state


def _named(state: PyTree) -> dict[str, Array]:
    paths = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in paths}


def _describe(value: object) -> str:
    is_tensor = isinstance(value, torch.Tensor)
    return f"{value.dtype} {tuple(value.shape)}" if is_tensor else type(value).__name__  # type: ignore[attr-defined]


def _is_key(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _raw(x: Array) -> Array:
    return jax.random.key_data(x) if _is_key(x) else x
