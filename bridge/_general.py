"""The general path: any optax transformation runs whole in XLA, and its updates are copied back."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax
import torch
from jax import Array
from torch import Tensor

from funclip._base.states import ClipState
from funclip._base.trees import PyTree
from funclip._steps.decide import forget_if
from funclip._steps.limits import select
from funclip._steps.policy import State
from funclip.bridge._memory.crossing import Vector, cross
from funclip.bridge._memory.gradients import Gradients, home_device, is_dtensor, plain
from funclip.bridge._memory.views import stored_values
from funclip.bridge._ranks.groups import Groups
from funclip.bridge._runner import Outcome

_ADVICE = "Pass a funclip clipper itself, not wrapped or chained, to take the fast path."


class General:
    """The transformation sees a dict by name, or a list if the parameters came without names."""

    def __init__(
        self,
        transformation: optax.GradientTransformation,
        named: dict[str, Tensor],
        groups: Groups,
        wide: bool,
    ) -> None:
        parameters = list(named.values())
        if any(is_dtensor(p) or p.is_meta for p in parameters):
            raise ValueError(f"This transformation needs whole parameters in memory. {_ADVICE}")
        if groups.shards or groups.pipeline is not None:
            raise ValueError(f"This transformation would see only this rank's shards. {_ADVICE}")
        self.transformation = optax.with_extra_args_support(transformation)
        self.names = None if list(named) == list(map(str, range(len(named)))) else list(named)
        self._update = jax.jit(self._updates)
        init = jax.jit(
            lambda params: _own(([jnp.zeros(())], transformation.init(self.tree(params))))
        )
        weights = list(map(plain, parameters))
        self.state = cross(init, weights, device=home_device(parameters), x64=wide)[1]

    def check(self, names: Sequence[str], gradients: Gradients, groups: Groups) -> None:
        for grad in gradients.local:
            if grad is not None and stored_values(grad) is not grad:
                raise ValueError(
                    f"A sparse or expanded gradient can't hold arbitrary updates. {_ADVICE}"
                )

    def __call__(self, gradients: Gradients, norms: Vector, outcome: Outcome) -> State:
        gradients.separate_()
        weights, grads = list(map(plain, gradients.parameters)), gradients.local
        # Zeros stand in for missing gradients, so that one program serves every step.
        filled = [
            torch.zeros_like(w) if g is None else g for w, g in zip(weights, grads, strict=True)
        ]
        skipped = outcome.state.skip_state.skipped
        _, self.state = cross(
            self._update,
            filled + weights,
            self.state,
            skipped,
            device=gradients.device,
            x64=gradients.wide,
            into=grads,
        )
        return outcome.state

    def tree(self, leaves: list[Array]) -> PyTree:
        return leaves if self.names is None else dict(zip(self.names, leaves, strict=True))

    def _updates(
        self, arrays: list[Array], old: PyTree, skipped: Array
    ) -> tuple[list[Array], PyTree]:
        grads, params = arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :]
        updates, new = self.transformation.update(
            self.tree(grads), old, self.tree(params), output_axis_first=True
        )

        def kept(new: PyTree, old: PyTree) -> PyTree:
            if not isinstance(new, ClipState):
                return select(skipped == 0, new, old)
            return forget_if(skipped == 1, new, old)

        state = jax.tree.map(kept, new, old, is_leaf=lambda node: isinstance(node, ClipState))
        return _own((updates if self.names is None else [updates[n] for n in self.names], state))


def _own(tree: PyTree) -> PyTree:
    """jit hands back an unchanged input as it is, which here would be torch's memory."""
    return jax.tree.map(jnp.copy, tree)
