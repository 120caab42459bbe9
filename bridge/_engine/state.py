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
from funclip.bridge._engine.decision import Answer, Decider, Inputs
from funclip.bridge._grads.arriving import LAG, Arriving
from funclip.bridge._grads.devices import float64_home, upload
from funclip.bridge._grads.dlpack import running_on, to_torch


class _Late(NamedTuple):
    """What an accelerator sends of a step."""

    skipped: Tensor
    inputs: Inputs | None  # if `core` has yet to see them


class EngineState(NamedTuple):
    """It is never changed, so to undo a step is to keep the state from before it.

    Attributes:
        core: that of the core's `decide`.
        general: that of a transformation on the general path.
        device: of the gradients. The arrays are where XLA decides for that.
        step_count: a copy of the core's, which the host has without waiting.
        streak: how many steps in a row were skipped, up to the `late` ones.
        late: the last steps, whose verdicts an accelerator is still sending.
        behind: if `core` has not seen those either, what will move it as they arrive.
    """

    core: State
    general: PyTree
    device: torch.device
    float64: bool
    step_count: int = 0
    streak: int = 0
    late: tuple[Arriving[_Late], ...] = ()
    behind: Decider | None = None

    def after(self, answer: Answer, inputs: Inputs | None = None) -> Self:
        """With one more step, whose `inputs` are given if `core` has not seen them."""
        state = self._replace(step_count=self.step_count + 1)
        if answer.is_on_host:
            return state._replace(streak=self.streak + 1 if answer.read().skipped else 0)
        step = Arriving(_Late(answer.unread("skipped"), inputs), self.device)
        return state._replace(late=(*self.late, step)).settled(but=LAG)

    def settled(self, but: int = 0) -> Self:
        """With the late steps, `but` for so many of the last. It waits for those that it takes."""
        core = self.core
        streak = self.streak
        count = max(0, len(self.late) - but)
        for step in self.late[:count]:
            skipped, inputs = step.wait()
            streak = streak + 1 if skipped else 0
            if self.behind is not None and inputs is not None:
                _, core = self.behind(inputs, core, self.device, self.float64)
        late = self.late[count:]
        behind = self.behind if late else None
        return self._replace(core=core, streak=streak, late=late, behind=behind)

    def decided(self) -> Self:
        """With a `core` that has seen every step. It waits only if that is behind."""
        return self if self.behind is None else self.settled()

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
