"""A clipper for each group of parameters, from one measurement."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import KeyPath

from funclip._base.parts import OneGroup
from funclip._base.states import ClipState, GroupStates, groups_of
from funclip._base.trees import (
    Leaves,
    PyTree,
    by_prefix,
    check_gradients,
    evaluated,
    is_fp8_state,
    leaf_ids,
    leaf_name,
)
from funclip._steps.decide import Clipping, record_groups
from funclip._steps.layout import Layout, Place
from funclip._steps.limits import as_rule
from funclip._steps.policy import Policy, State
from funclip._transforms.clipper import Recipe, Transformation


def clip_by_group(
    clippers: Mapping[Any, optax.GradientTransformation | None],
    labels: PyTree,
    *,
    layer_axes: PyTree = None,
    shard_specs: PyTree = None,
    track_leaves: bool = False,
    float64: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Give each group of leaves its own clipper. Unlike `optax.partition`, this is one clipper.

    So it measures once, and `guard` judges the step by the norm of all groups together. Metrics
    are "grad_norm" for that, and "actor/grad_norm" and so on for the groups.

    Args:
        clippers: a funclip clipper for each label, all of one `norm_type`. None sets the group
            aside: it is not measured or clipped. `guard` still unscales it, and skips a step on
            which it is not finite.
        labels: a prefix of the tree with a label for each leaf, or a function from the tree to one.
        layer_axes: with `shard_specs`, for the clippers that have none of their own. All leaves
            are tracked, or summed in float64, if any clipper asks for it.

    Notes:
        - To measure a group without clipping it, give it `clip_by_global_norm(float("inf"))`.
        - In torch, labels go by the parameters' names. A key may be a name or its start, and a
          function may take one name or a dict of all. Prefixes such as DDP's `module.` are left
          out.

    Examples:
        >>> clippers = {"actor": funclip.clip_by_global_norm(1.0), "scale": None}
        >>> clipper = funclip.clip_by_group(clippers, {"w": "actor", "s": "scale"})
        >>> grads = {"w": jnp.array([3.0, 4.0]), "s": jnp.array(448.0)}
        >>> updates, state = clipper.update(grads, clipper.init(grads))
        >>> print(updates["w"], updates["s"], funclip.metrics(state)["actor/grad_norm"])
        [0.6 0.8] 448.0 5.0
    """
    members = _recipes(clippers)
    orders = {label: recipe.policy.order for label, recipe in members.items()}
    if len(set(orders.values())) > 1:
        by_label = {label: order.p for label, order in orders.items()}
        raise ValueError(f"The groups share one norm, so they need one norm_type, not {by_label}.")
    policy = Policy(
        OneGroup(),
        as_rule("", np.inf),
        next(iter(orders.values())),
        bounds_norm=all(recipe.policy.bounds_norm for recipe in members.values()),
        groups={label: recipe.policy for label, recipe in members.items()},
    )
    track_leaves = track_leaves or any(recipe.track_leaves for recipe in members.values())
    float64 = float64 or any(recipe.float64 for recipe in members.values())
    members = {label: replace(recipe, float64=float64) for label, recipe in members.items()}
    aside = frozenset(label for label, clipper in clippers.items() if clipper is None)
    options = layer_axes, shard_specs, track_leaves, float64
    return Transformation.of(
        GroupRecipe(policy, *options, members=members, aside=aside, labels=labels)
    )


def _recipes(clippers: Mapping[Any, Any]) -> dict[str, Recipe]:
    if not isinstance(clippers, Mapping) or all(x is None for x in clippers.values()):
        raise ValueError("clippers must be a dict by label, with at least one clipper in it.")
    if len(set(map(str, clippers))) < len(clippers):
        raise ValueError(f"The labels {list(clippers)} must differ as text too, to name metrics.")
    for label, x in clippers.items():
        if x is not None and (not isinstance(x, Transformation) or x.recipe.policy.groups):
            raise ValueError(
                f"The clipper of {label!r} must be None or a funclip clipper, such as "
                "clip_by_global_norm(1.0): not wrapped, chained or itself made of groups."
            )
    return {str(label): x.recipe for label, x in clippers.items() if x is not None}


@dataclass(frozen=True, eq=False)
class GroupRecipe(Recipe):
    members: Mapping[str, Recipe] = field(default_factory=dict)
    aside: frozenset[Hashable] = frozenset()
    labels: PyTree = None

    def layout(self, tree: PyTree, of_gradients: bool = True) -> Layout:
        leaves = Leaves.of(tree)
        has_choice = len(self.members) + len(self.aside) > 1
        labels = evaluated(
            "labels", self.labels, leaves, lambda x: has_choice and isinstance(x, str | int)
        )
        label_of = by_prefix("labels", labels)
        if of_gradients:
            check_gradients(tree, counts=lambda path: label_of(path) not in self.aside)
            leaves = leaves._replace(values=[jnp.asarray(x) for x in leaves.values])
        groups = [None if is_fp8_state(p) else self._group(p, label_of(p)) for p in leaves.paths]
        places: dict[int, Place] = {}
        for label, member in self.members.items():
            indices = [i for i, group in enumerate(groups) if group == label]
            specs = self.shard_specs if member.shard_specs is None else member.shard_specs
            axes = self.layer_axes if member.layer_axes is None else member.layer_axes
            of_group = Layout.of(leaves.only(indices), specs, axes, strict=of_gradients).places
            places |= {i: x._replace(group=label) for i, x in zip(indices, of_group, strict=True)}
        if leaves.paths and not places:
            raise ValueError("The labels set every leaf aside, so nothing would be clipped.")
        return Layout(leaves.only(sorted(places)), tuple(places[i] for i in sorted(places)))

    def init_parts(
        self, names: Sequence[str], groups: Sequence[str | None], dtype: np.dtype
    ) -> ClipState:
        states = {}
        for label, member in self.members.items():
            its_names = [name for name, group in zip(names, groups, strict=True) if group == label]
            plain = Recipe(member.policy).init_parts(its_names, (), dtype)
            by_part = member.policy.grouping.tells_parts_apart and plain.rule_state
            if any(map(jnp.ndim, jax.tree.leaves(by_part))):  # ids say whose a history is
                plain = plain._replace(leaf_ids=jnp.asarray(leaf_ids(its_names or [""])))
            states[label] = plain
        return super().init_parts(names, groups, dtype)._replace(rule_state=GroupStates(states))

    def apply(
        self,
        layout: Layout,
        clipping: Clipping,
        state: State,
        params: PyTree,
        extra: Mapping[str, Any],
    ) -> tuple[list[Array], Array, State]:
        values, states, fired = {}, {}, clipping.fired
        for label, member in self.members.items():
            of_group = state._replace(clip_state=groups_of(state.clip_state)[label])
            values[label], changed, of_group = member.apply(
                layout.only(label), clipping.groups[label], of_group, params, extra
            )
            states[label], fired = of_group.clip_state, fired | changed
        if not self.policy.bounds_norm:
            state = record_groups(self.policy.order, state, states, fired)
        return layout.merged(values), fired, state

    def _group(self, path: KeyPath, label: Any) -> str | None:
        if label in self.aside:
            return None
        if str(label) not in self.members:
            raise ValueError(
                f"Leaf {leaf_name(path)!r} has the label {label!r}, but clippers has only "
                f"{[*self.members, *self.aside]}."
            )
        return str(label)
