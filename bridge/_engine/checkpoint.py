"""An engine's state as plain tensors by name, which `torch.load(weights_only=True)` accepts.

docs/checkpoints.md gives the formats.
"""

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
from funclip.bridge._engine.binding import Binding
from funclip.bridge._engine.state import EngineState
from funclip.bridge._grads.devices import HOST
from funclip.bridge._grads.dlpack import running_on, to_jax, to_torch
from funclip.bridge._grads.parameters import uncompiled, without_wrappers

ByPath = dict[str, Tensor]  # tensors by their paths in the state
Misfits = dict[str, str]  # for each field of the state that can't be loaded, why

INCIDENTS = "incidents"  # a key that any format may have, and that the engine reads
_KEYS_BY_FORMAT = {
    1: {"format", "state"},
    2: {"format", "state", "name_ids"},
    4: {"format", "state", "name_ids", "norm_type"},
}
_NORM_HISTORIES = "rule_state", "clip_state/rule_state", "skip_state/skip_rule_state"


def save(state: EngineState, binding: Binding, names: Sequence[str]) -> dict[str, Any]:
    """In the oldest format that holds all of it. `names` are those of the parameters."""
    tensors, ids = _as_tensors(_saved_form(state, binding), state.device), _ids(binding, names)
    if _histories_of_norms(tensors):
        norm_type = binding.policy.order.p
        return {"format": 4, "state": tensors, "name_ids": ids, "norm_type": norm_type}
    if len(ids):
        return {"format": 2, "state": tensors, "name_ids": ids}
    return {"format": 1, "state": tensors}


def load(saved: Any, current: EngineState, binding: Binding) -> EngineState:
    """The saved state, or an error that says how it differs from the `current` one."""
    _check_form(saved)
    form = _saved_form(current, binding)
    wanted = _as_tensors(form, current.device)
    # On the general path a state has the parameters' names, which releases took with `_orig_mod.`.
    tensors = {x if x in wanted else uncompiled(x): tensor for x, tensor in saved["state"].items()}
    misfits = _missing_and_extra(tensors, wanted)
    norm_type = binding.policy.order.p
    if saved.get("norm_type", norm_type) != norm_type:
        why = f"The state's history is of norms of norm_type {saved['norm_type']}, not {norm_type}."
        misfits |= dict.fromkeys(_histories_of_norms(wanted), why)
    misfits |= _of_other_types(tensors, wanted, current.float64)
    fitting = {path: tensors[path] for path in wanted if _field(path) not in misfits}
    fitting, of_other_names = _following_names(fitting, saved.get("name_ids", ()), binding)
    _refuse_or_warn(misfits | of_other_names, binding.options.restart_on_mismatch)

    with running_on(HOST, float64=True):
        tensors = wanted | fitting  # what doesn't fit stays as it is
        arrays = [_as_array(tensors[path], like) for path, like in _by_path(form).items()]
        loaded = jax.tree.unflatten(jax.tree.structure(form), arrays)
        if damage := find_damage(loaded, form):
            raise ValueError(f"The state is damaged: {damage}.")
    return _from_saved_form(loaded, current, binding)


def to_bytes(saved: dict[str, Any]) -> bytes:
    torch.save(saved, file := io.BytesIO())
    return file.getvalue()


def from_bytes(packed: bytes) -> dict[str, Any]:
    try:
        return torch.load(io.BytesIO(packed), map_location=HOST, weights_only=True)
    except Exception as error:  # torch raises half a dozen kinds
        raise ValueError(f"The clipper's state is damaged: {error}") from error


def _saved_form(state: EngineState, binding: Binding) -> PyTree:
    """Only what means something: no limit on the general path, and no skips for a `Clipper`."""
    clips: PyTree = state.core.clip_state
    if binding.general is not None:
        clips = {"norm": clips.grad_norm, "steps": clips.step_count, "inner": state.general}
    if not binding.options.has_optimizer:
        return clips
    fields = {name: x for name, x in state.core._asdict().items() if x is not None}
    return fields | {"clip_state": clips}


def _from_saved_form(form: PyTree, current: EngineState, binding: Binding) -> EngineState:
    core, clips, general = current.core, form, None
    if binding.options.has_optimizer:
        core, clips = core._replace(**form), form["clip_state"]
    if binding.general is not None:
        general, measured = clips["inner"], current.core.clip_state
        clips = measured._replace(grad_norm=clips["norm"], step_count=clips["steps"])
    state = current._replace(core=core._replace(clip_state=clips), general=general)
    on_host = state.read()
    return state.to(current.device)._replace(
        step_count=int(on_host.clip_state.step_count),
        streak=int(on_host.skip_state.skipped_streak) if on_host.skip_state else 0,
    )


def _check_form(saved: object) -> None:
    if not isinstance(saved, Mapping) or not _KEYS_BY_FORMAT[1] <= set(saved):
        raise ValueError('This is not the state_dict of a funclip clipper: {"format", "state"}.')
    number, state = saved["format"], saved["state"]
    if type(number) is not int or set(saved) - {INCIDENTS} != _KEYS_BY_FORMAT.get(number):
        raise ValueError(
            f"The state has format {number!r}, with {list(saved)}. We read {_KEYS_BY_FORMAT}."
        )
    if not (isinstance(state, Mapping) and all(isinstance(path, str) for path in state)):
        raise ValueError('The state is damaged: "state" must be a dict of tensors by name.')
    if "name_ids" in saved and not (_is_readable(ids := saved["name_ids"]) and ids.ndim == 1):
        raise ValueError('The state is damaged: "name_ids" must be a vector.')
    if not isinstance(saved.get("norm_type", 2.0), int | float):
        raise ValueError('The state is damaged: "norm_type" must be a number.')


def _missing_and_extra(tensors: ByPath, wanted: ByPath) -> Misfits:
    missing, extra = sorted(wanted.keys() - tensors), sorted(tensors.keys() - wanted)
    why = f"The state is of another clipper: it lacks {missing} and has {extra} besides."
    return dict.fromkeys(map(_field, missing + extra), why)


def _of_other_types(tensors: ByPath, wanted: ByPath, float64: bool) -> Misfits:
    misfits = {}
    for path, like in wanted.items():
        # With float64 gradients, a float32 entry would turn float64 at its next step anyway.
        fitting = [like, like.double()] if float64 and like.dtype == torch.float32 else [like]
        if path in tensors and _describe(tensors[path]) not in map(_describe, fitting):
            misfits[_field(path)] = (
                f"The state doesn't fit: {path!r} is {_describe(tensors[path])}, where this "
                f"clipper has {_describe(like)}."
            )
    return misfits


def _following_names(tensors: ByPath, saved_ids: Any, binding: Binding) -> tuple[ByPath, Misfits]:
    """With the entries for parts in today's order. Without names, they follow positions."""
    ids = _ids(binding, binding.names).tolist()
    if not (ids and len(saved_ids)) or ids == saved_ids.tolist():
        return tensors, {}
    saved_position = {id_: i for i, id_ in enumerate(saved_ids.tolist())}
    has_same_names = sorted(saved_position) == sorted(ids)
    ordered, misfits = dict(tensors), {}
    for path, tensor in tensors.items():
        parts = _parts_under(path, binding) if tensor.ndim else []
        if parts and not has_same_names:
            misfits[_field(path)] = "The state's entries are for parameters of other names."
        elif parts and tensor.shape[-1] == len(parts):
            # A group has entries for only some parts, so each one's rank among those counts.
            positions = torch.tensor([saved_position[ids[part]] for part in parts])
            ordered[path] = tensor[..., positions.argsort().argsort()]
    return {path: x for path, x in ordered.items() if _field(path) not in misfits}, misfits


def _refuse_or_warn(misfits: Misfits, restart: bool) -> None:
    if misfits and not restart:
        raise ValueError(
            f"{next(iter(misfits.values()))} To keep what fits and start the rest anew, pass "
            "restart_on_mismatch=True."
        )
    if misfits:
        fields = sorted(misfits)
        warnings.warn(f"These don't fit this clipper, and start anew: {fields}.", stacklevel=5)


def _ids(binding: Binding, names: Sequence[str]) -> Tensor:
    """Of the parts, if the state has entries for each and the parameters have names."""
    parts = []
    if binding.saved_by_part and not all(name.isdecimal() for name in names):
        # With its group in its name, a part that has changed groups doesn't pass for the same.
        pairs = zip(binding.name_parts(names), binding.agreement.labels, strict=True)
        parts = [name if label is None else f"{name} in {label}" for name, label in pairs]
    return torch.from_numpy(leaf_ids(list(map(without_wrappers, parts)))).long()


def _parts_under(path: str, binding: Binding) -> Sequence[int]:
    path = path.removeprefix("clip_state/") + "/"
    return next((x for start, x in binding.saved_by_part.items() if path.startswith(start)), [])


def _histories_of_norms(tensors: ByPath) -> set[str]:
    """Their fields. A schedule has only a count."""
    floats = [path for path, x in tensors.items() if x.is_floating_point()]
    return {_field(path) for path in floats if path.startswith(_NORM_HISTORIES)}


def _field(path: str) -> str:
    """The field of our states that a path lies in. One field fits whole, or not at all."""
    steps = path.split("/")
    depth = 2 if steps[0] in ("clip_state", "skip_state", "loss_state") else 1
    return "/".join(steps[:depth])


def _by_path(state: PyTree) -> dict[str, Array]:
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in leaves}


def _as_tensors(state: PyTree, device: torch.device) -> ByPath:
    with running_on(device, float64=True):
        arrays = _by_path(state)
        plain = [jax.random.key_data(x) if _is_key(x) else x for x in arrays.values()]
        return dict(zip(arrays, to_torch(plain, device), strict=True))


def _as_array(tensor: Tensor, like: Array) -> Array:
    array = jnp.copy(to_jax(tensor.to(HOST, copy=True), HOST))
    if _is_key(like):
        return jax.random.wrap_key_data(array, impl=jax.random.key_impl(like))
    return array


def _is_key(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _is_readable(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_meta


def _describe(value: object) -> str:
    return f"{value.dtype} {tuple(value.shape)}" if _is_readable(value) else type(value).__name__
