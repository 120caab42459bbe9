"""A clipper's state, where XLA decides: what it shows, and its saved form."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch import Tensor

from funclip._base.states import ClipState, groups_of, states_of
from funclip._base.trees import PyTree
from funclip._observe.metrics import metrics, skip_metrics, state_metrics
from funclip._steps.policy import Policy, State
from funclip.bridge._state import checkpoint
from funclip.bridge._xla.calls import running_on, to_torch
from funclip.bridge._xla.routes import float64_home

_state_metrics, _skip_metrics = jax.jit(state_metrics), jax.jit(skip_metrics)


@dataclass
class History:
    """On the general path, `inner` is the transformation's state, and `state` only measures.

    Attributes:
        can_skip: whether the fields for skipping mean anything, and so are shown and saved.
        by_part: the paths in a saved state under which arrays have entries for parts, and which.
    """

    state: State
    inner: PyTree
    is_general: bool
    can_skip: bool
    by_part: Mapping[str, Sequence[int]]
    norm_type: float
    device: torch.device
    float64: bool
    step: int | None = None  # a copy of the state's count, which the host has without waiting
    longest_streak: int = 0  # no more steps than this can have been skipped in a row

    def put(self, state: State, inner: PyTree) -> None:
        with running_on(self.device, float64=True) as place:
            self.state, self.inner = jax.device_put((state, inner), place)
        self.step, self.longest_streak = None, int(self.read(state.skip_state.skipped_streak))  # type: ignore[union-attr]

    def read(self, tree: PyTree) -> PyTree:
        with running_on(self.device, self.float64):
            return jax.device_get(tree)

    def count_step(self) -> int:
        self.step = self.step + 1 if self.step else int(self.read(self.state.clip_state.step_count))
        return self.step

    def metrics(self) -> dict[str, Tensor]:
        with running_on(self.device, self.float64):
            found = _state_metrics(self.state.clip_state)
            if self.is_general:
                found = {"grad_norm": found["grad_norm"]}
                found |= metrics(self.inner) if states_of(ClipState, self.inner) else {}
            return self.in_torch(found | (_skip_metrics(self.state) if self.can_skip else {}))

    def counts(self) -> Tensor:
        """Of all steps, those clipped, and those skipped."""
        with running_on(self.device, self.float64):
            return self.in_torch({"": _counts(self.state)})[""]

    def in_torch(self, arrays: Mapping[str, Array]) -> dict[str, Tensor]:
        tensors = to_torch(list(arrays.values()), self.device)
        device = float64_home(self.device) if self.float64 else self.device
        return {name: x.to(device) for name, x in zip(arrays, tensors, strict=True)}

    def check_can_grow(self, policy: Policy) -> None:
        ours = self.state.clip_state
        pairs = [(policy, ours), *((policy.groups[k], x) for k, x in groups_of(ours).items())]
        by_part = [x.rule_state for theirs, x in pairs if theirs.grouping.tells_parts_apart]
        if any(map(np.ndim, jax.tree.leaves((by_part, self.inner)))):
            raise ValueError(
                "The transformation keeps a history for each parameter, so none can be added. "
                "List them all from the start; those without a gradient cost nothing."
            )

    def save(self, names: Sequence[str] | None) -> dict[str, Any]:
        names = names if self.by_part else None
        return checkpoint.save(self._saved_form(), self.device, self.norm_type, names)

    def prepare_load(
        self, saved: object, names: Sequence[str] | None, float64: bool, restart: bool
    ) -> Callable[[], None]:
        """Check a saved state, and return the function that puts it in place."""
        like, state, inner = self._saved_form(), self.state, None
        found = checkpoint.load(
            saved, like, self.device, self.norm_type, float64, restart, names, self.by_part
        )
        if self.can_skip:
            state, found = state._replace(**found), found["clip_state"]
        if self.is_general:
            counts = {"grad_norm": found["norm"], "step_count": found["steps"]}
            inner, found = found["inner"], self.state.clip_state._replace(**counts)

        def commit() -> None:
            self.float64 = float64
            self.put(state._replace(clip_state=found), inner)

        return commit

    def _saved_form(self) -> PyTree:
        ours: Any = self.state.clip_state
        if self.is_general:
            ours = {"norm": ours.grad_norm, "steps": ours.step_count, "inner": self.inner}
        judging = {name: x for name, x in self.state._asdict().items() if x is not None}
        return judging | {"clip_state": ours} if self.can_skip else ours


@jax.jit
def _counts(state: Any) -> Array:
    clips = state.clip_state
    return jnp.stack([clips.step_count, clips.clip_count, state.skip_state.skipped_total])
