"""What a clipper's `layer_axes` and labels make of torch's named parameters."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from torch import Tensor

from funclip._base.layers import Layers
from funclip._base.trees import PyTree, is_function
from funclip._transforms.clipper import Recipe
from funclip._transforms.groups import GroupRecipe
from funclip.bridge._distributed.groups import Groups
from funclip.bridge._grads.parameters import without_wrappers

_NO_NAMES = "The parameters came without names: pass the module, or its named_parameters()."


class Parts(NamedTuple):
    """It holds no parameter, so that those which a trainer replaces can be freed."""

    slots: list[int]  # of the parameters that are not set aside
    labels: list[str | None]  # the group of each of those
    layers: list[Layers]

    @property
    def are_stacked(self) -> bool:
        return any(layers.dims for layers in self.layers)

    def labels_by_name(self, parameter_names: Sequence[str]) -> dict[str, str | None]:
        owners = zip(self.slots, self.layers, self.labels, strict=True)
        return {part: label for i, x, label in owners for part in x.names(parameter_names[i])}

    def of_group(self, label: str) -> "Parts":
        kept = [i for i, x in enumerate(self.labels) if x == label]
        slots, layers = [self.slots[i] for i in kept], [self.layers[i] for i in kept]
        return Parts(slots, [label] * len(kept), layers)


def find_parts(named: Mapping[str, Tensor], recipe: Recipe, groups: Groups) -> Parts:
    members = recipe.members if isinstance(recipe, GroupRecipe) else {}
    if any(x.shard_specs is not None for x in (recipe, *members.values())):
        raise ValueError("shard_specs is for JAX. For torch, use DTensors or param_to_pgs.")
    if recipe.layer_axes is None and not members:
        return Parts(list(range(len(named))), [None] * len(named), [Layers()] * len(named))
    names = list(named)
    bare = list(map(without_wrappers, names))
    shapes = (jax.ShapeDtypeStruct(tuple(p.shape), np.float32) for p in named.values())
    tree = OrderedDict(zip(bare if len(set(bare)) == len(bare) else names, shapes, strict=True))
    has_names = not all(name.isdecimal() for name in names)
    try:
        layout = _by_names(recipe, tree).layout(tree, of_gradients=False)
    except ValueError as error:
        raise error if has_names else ValueError(f"{error} {_NO_NAMES}") from None
    labels, layers = [x.group for x in layout.places], [x.layers for x in layout.places]
    if not has_names and (unused := set(members) - set(labels)):
        raise ValueError(f"No parameter has the label {min(unused)!r}. {_NO_NAMES}")
    for slot, stack in zip(layout.leaves.slots, layers, strict=True):
        if stack.dims and groups.shards_of.get(id(named[name := names[slot]])):
            raise ValueError(f"param_to_pgs doesn't say which layers of {name!r} a rank holds.")
    return Parts(list(layout.leaves.slots), labels, layers)


def new_names(old: Mapping[str, Tensor | None], new: Mapping[str, Tensor]) -> list[str]:
    """For each old parameter: the name of the same tensor, else the same name, else the next."""
    by_id = {id(p): name for name, p in new.items()}
    same_tensor = {name: by_id[id(p)] for name, p in old.items() if id(p) in by_id}
    free = new.keys() - same_tensor.values()
    matched = {name: name for name in old if name in free} | same_tensor
    taken = set(matched.values())
    rest = (name for name in new if name not in taken)
    return [matched[name] if name in matched else next(rest) for name in old]


def entries_for_parts(recipe: Recipe, labels: Sequence[str | None]) -> dict[str, Sequence[int]]:
    """The paths in a saved state under which arrays have entries for parts, and for which."""
    every, paths = range(len(labels)), dict[str, Sequence[int]]()
    if recipe.track_leaves:
        paths["leaf_grad_norms/"] = every
    if recipe.policy.grouping.tells_parts_apart:
        paths["rule_state/"] = every
    for label, policy in recipe.policy.groups.items():
        if policy.grouping.tells_parts_apart:
            paths[f"rule_state/by_label/{label}/rule_state/"] = [
                i for i in every if labels[i] == label
            ]
    return paths


def _by_names(recipe: Recipe, tree: Mapping[str, Any]) -> Recipe:
    recipe = replace(recipe, layer_axes=_resolved(recipe.layer_axes, tree))
    if not isinstance(recipe, GroupRecipe):
        return recipe
    members = {label: _by_names(member, tree) for label, member in recipe.members.items()}
    return replace(recipe, members=members, labels=_resolved(recipe.labels, tree))


def _resolved(setting: PyTree, tree: Mapping[str, Any]) -> PyTree:
    """A function may take the dict of all parameters, as in JAX, or one name at a time."""
    if is_function(setting):
        whole = None
        with suppress(AttributeError, KeyError, TypeError):  # it took the dict for a name
            whole = setting(dict(tree))
        setting = whole if isinstance(whole, Mapping | list) else {x: setting(x) for x in tree}
        setting = dict(zip(tree, setting, strict=True)) if isinstance(setting, list) else setting
    if isinstance(setting, Mapping):
        return {without_wrappers(str(name)): x for name, x in setting.items()}
    return setting
