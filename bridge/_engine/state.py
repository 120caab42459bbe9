"""What an engine remembers, and the metrics that show it."""

from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import torch
from jax import Array
from torch import Tensor

from funclip._base.states import ClipState, states_of
from funclip._base.trees import PyTree
from funclip._observe.metrics import metrics, skip_metrics, state_metrics
from funclip._steps.policy import State
from funclip.bridge._grads.devices import float64_home, upload
from funclip.bridge._grads.dlpack import running_on, to_torch


class EngineState(NamedTuple):
    """It is never changed, so to undo a step is to keep the state from before it.

    Attributes:
        core: that of the core's `decide`.
        general: that of a transformation on the general path.
        device: of the gradients. The arrays are where XLA decides for that.
        step_count: a copy of the core's, which the host has without waiting.
        streak_bound: no more steps than this can have been skipped in a row.
    """

    core: State
    general: PyTree
    device: torch.device
    float64: bool
    step_count: int = 0
    streak_bound: int = 0

    def to(self, device: torch.device) -> Self:
        with running_on(device, float64=True) as jax_device:
            core, general = jax.device_put((self.core, self.general), jax_device)
        return self._replace(core=core, general=general, device=device)

    def with_leaves_of(self, other: Self) -> Self:
        """For parameters that have been added to, whose tracked norms start anew."""
        fresh = other.core.clip_state
        clips = self.core.clip_state._replace(
            leaf_grad_norms=fresh.leaf_grad_norms, leaf_ids=fresh.leaf_ids
        )
        return self._replace(core=self.core._replace(clip_state=clips)).to(other.device)

    def read(self) -> State:
        """`core` in NumPy. This waits for the device."""
        with running_on(self.device, self.float64):
            return jax.device_get(self.core)

    def metrics(self, is_general: bool, with_skips: bool) -> dict[str, Tensor]:
        with running_on(self.device, self.float64):
            stacked = _metrics(self.core, self.general, is_general, with_skips)
            return dict(zip(stacked.names, self.in_torch(stacked.values), strict=True))

    def counts(self) -> Tensor:
        """Of all steps, those clipped, and those skipped."""
        with running_on(self.device, self.float64):
            return self.in_torch(_counts(self.core))

    def in_torch(self, vector: Array) -> Tensor:
        """On the gradients' device, by one copy that doesn't wait."""
        (tensor,) = to_torch([vector], self.device)
        return upload(tensor, float64_home(self.device) if self.float64 else self.device)


@jax.tree_util.register_dataclass
@dataclass
class _Stacked:
    names: tuple[str, ...] = field(metadata={"static": True})
    values: Array


@partial(jax.jit, static_argnames=("is_general", "with_skips"))
def _metrics(core: State, general: PyTree, is_general: bool, with_skips: bool) -> _Stacked:
    values = state_metrics(core.clip_state)
    if is_general:
        values = {"grad_norm": values["grad_norm"]}
        values |= metrics(general) if states_of(ClipState, general) else {}
    if with_skips:
        values |= skip_metrics(core)
    dtype = core.clip_state.grad_norm.dtype
    return _Stacked(tuple(values), jnp.stack([x.astype(dtype) for x in values.values()]))


@jax.jit
def _counts(core: State) -> Array:
    clips, skips = core.clip_state, core.skip_state
    return jnp.stack([clips.step_count, clips.clip_count, skips.skipped_total if skips else 0])
