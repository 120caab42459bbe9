"""The general path: any optax transformation runs whole in XLA, and its updates are copied back."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax
import torch
from jax import Array
from torch import Tensor

from funclip._blame import leaf_norms
from funclip._combine import Norms
from funclip._metrics import metrics
from funclip._order import EUCLIDEAN
from funclip._skip import forget_if
from funclip._state import ClipState, states_of
from funclip._trees import PyTree
from funclip.bridge._dlpack import to_jax, to_torch
from funclip.bridge._dtensor import is_dtensor
from funclip.bridge._gradients import Gradients, home_device, owned
from funclip.bridge._views import stored_values

_ADVICE = "Pass a funclip clipper itself, not wrapped or chained, to take the fast path."


class GeneralPath:
    """The transformation sees a dict by `names`, or a list if there are none."""

    order = EUCLIDEAN

    def __init__(self, transformation: optax.GradientTransformation, names: list[str] | None):
        self.transformation, self.names = optax.with_extra_args_support(transformation), names
        self._update = jax.jit(self._updates)

    def init(self, parameters: Sequence[Tensor]) -> PyTree:
        if any(is_dtensor(p) or p.is_meta for p in parameters):
            raise ValueError(f"This transformation needs whole parameters in memory. {_ADVICE}")

        def init(params: list[Array]) -> PyTree:
            inner = _own(self.transformation.init(self._tree(params)))
            return {"norm": jnp.zeros(()), "steps": jnp.zeros((), jnp.int32), "inner": inner}

        device = home_device(parameters)
        state = jax.jit(init)([to_jax(p.to(device)) for p in parameters])
        return jax.block_until_ready(state)

    def check(self, names: Sequence[str], gradients: Gradients) -> None:
        if not gradients.layout.is_local:
            raise ValueError(f"This transformation would see only this rank's shards. {_ADVICE}")
        for grad in gradients.local:
            if grad is not None and stored_values(grad) is not grad:
                raise ValueError(
                    f"A sparse or expanded gradient can't hold arbitrary updates. {_ADVICE}"
                )

    def clip_(self, gradients: Gradients, norms: Norms, state: PyTree) -> PyTree:
        parameters, device = gradients.parameters, gradients.device
        # Zeros stand in for missing gradients, so that one program serves every step.
        grads = [
            torch.zeros_like(p, device=device) if g is None else g.to(device)
            for p, g in zip(parameters, gradients.local, strict=True)
        ]
        params = [p.to(device) for p in parameters]
        updates, inner = self._update(
            list(map(to_jax, grads)), state["inner"], list(map(to_jax, params))
        )
        for grad, update in zip(gradients.local, list(map(to_torch, updates)), strict=True):
            if grad is not None:
                grad.copy_(update)
        return {"norm": norms.total, "steps": state["steps"] + 1, "inner": inner}

    def forget_if(self, skipped: Array, before: PyTree, after: PyTree) -> PyTree:
        def undo(old: PyTree, new: PyTree) -> PyTree:
            return forget_if(skipped, old, new) if isinstance(old, ClipState) else old

        if not to_torch(skipped):
            return after
        states = before["inner"], after["inner"]
        inner = jax.tree.map(undo, *states, is_leaf=lambda node: isinstance(node, ClipState))
        return {**after, "inner": inner}

    def remembers_leaves(self, state: PyTree) -> bool:
        return any(x.ndim for x in jax.tree.leaves(state))

    def carry_over(self, old: PyTree, new: PyTree) -> PyTree:
        return old

    def metrics(self, state: PyTree) -> dict[str, Array]:
        found = metrics(state["inner"]) if states_of(ClipState, state["inner"]) else {}
        return {"grad_norm": state["norm"], **found}

    def step_count(self, state: PyTree) -> int:
        return int(state["steps"])

    def leaf_norms(self, state: PyTree, names: list[str]) -> dict[str, Tensor]:
        found = leaf_norms(state["inner"], self._tree([jnp.zeros(())] * len(names)))
        return {name: owned(norm) for name, norm in found.items()}

    def _updates(
        self, grads: list[Array], state: PyTree, params: list[Array]
    ) -> tuple[list[Array], PyTree]:
        updates, state = self.transformation.update(
            self._tree(grads), state, self._tree(params), output_axis_first=True
        )
        return _own((updates if self.names is None else [updates[n] for n in self.names], state))

    def _tree(self, leaves: list[Array]) -> PyTree:
        return leaves if self.names is None else dict(zip(self.names, leaves, strict=True))


def _own(tree: PyTree) -> PyTree:
    """jit hands back an unchanged input as it is, which here would be torch's memory."""
    return jax.tree.map(jnp.copy, tree)
