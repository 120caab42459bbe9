"""The general path: any optax transformation runs whole in XLA, and its updates are copied back."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import optax
import torch
from jax import Array
from torch import Tensor

from funclip._base.states import ClipState, SkipState
from funclip._base.trees import PyTree
from funclip._steps.decide import forget_if
from funclip._steps.limits import select
from funclip._steps.policy import State
from funclip.bridge._distributed.groups import Groups
from funclip.bridge._grads.dlpack import running_on, to_jax, to_torch
from funclip.bridge._grads.gradients import Gradients, home_device, is_dtensor, plain
from funclip.bridge._grads.views import stored_values

_ADVICE = "Pass a funclip clipper itself, not wrapped or chained, to take the fast path."


class General:
    """The transformation sees a dict by name, or a list if the parameters came without names."""

    def __init__(
        self,
        transformation: optax.GradientTransformation,
        named: Mapping[str, Tensor],
        groups: Groups,
    ) -> None:
        if any(is_dtensor(p) or p.is_meta for p in named.values()):
            raise ValueError(f"This transformation needs whole parameters in memory. {_ADVICE}")
        if groups.are_given:
            raise ValueError(f"This transformation would see only this rank's shards. {_ADVICE}")
        self.transformation, self.names = optax.with_extra_args_support(transformation), list(named)
        self.is_list = self.names == list(map(str, range(len(named))))
        self._update = jax.jit(self._updates)

    def init(self, parameters: list[Tensor], float64: bool) -> PyTree:
        with running_on(device := home_device(parameters), float64):
            weights = [to_jax(plain(p), device) for p in parameters]
            init = jax.jit(lambda x: _copied(self.transformation.init(self.tree(x))))
            return jax.block_until_ready(init(weights))

    def check(self, gradients: Gradients) -> None:
        if any(grad is not None and stored_values(grad) is not grad for grad in gradients.local):
            raise ValueError(
                f"A sparse or expanded gradient can't hold arbitrary updates. {_ADVICE}"
            )

    def apply_(self, gradients: Gradients, state: PyTree, decided: State) -> PyTree:
        """Returns the transformation's new state. A step that is `decided` against moves none."""
        device = gradients.device
        gradients.separate_()
        weights = list(map(plain, gradients.parameters))
        # Zeros stand in for missing gradients, so that one program serves every step.
        pairs = zip(weights, gradients.local, strict=True)
        grads = [torch.zeros_like(w) if g is None else g for w, g in pairs]
        with running_on(device, gradients.float64):
            inputs = [[to_jax(x, device) for x in tensors] for tensors in (grads, weights)]
            updates, state = self._update(*inputs, state, decided.skip_state)
            to_torch(updates, device, gradients.local, inputs)
        return state

    def tree(self, leaves: list[Array]) -> PyTree:
        return leaves if self.is_list else dict(zip(self.names, leaves, strict=True))

    def _updates(
        self, grads: list[Array], params: list[Array], old: PyTree, skips: SkipState
    ) -> tuple[list[Array], PyTree]:
        skipped = skips.skipped == 1
        updates, new = self.transformation.update(
            self.tree(grads), old, self.tree(params), output_axis_first=True
        )

        def kept(new: PyTree, old: PyTree) -> PyTree:
            if isinstance(new, ClipState):  # it still shows the norm of a skipped step
                return forget_if(skipped, new, old)
            return select(~skipped, new, old)

        state = jax.tree.map(kept, new, old, is_leaf=lambda node: isinstance(node, ClipState))
        return _copied((updates if self.is_list else [updates[x] for x in self.names], state))


def _copied(tree: PyTree) -> PyTree:
    """jit hands back an unchanged input as it is, which here would be torch's memory."""
    return jax.tree.map(jnp.copy, tree)
