"""An optimizer's weights and state, to put back if a step fails halfway."""

from typing import Any

import jax
import torch
from torch import Tensor

from funclip.bridge._grads.gradients import is_dtensor
from funclip.bridge._grads.parameters import parameters_by_id


class Snapshot:
    """`on_host` spares a device's memory, for a copy that is taken only once."""

    @torch.no_grad()
    def __init__(self, optimizer: Any, on_host: bool) -> None:
        self._live_state = getattr(optimizer, "state", {})
        # New dicts and lists around the same tensors.
        self._state = {key: jax.tree.map(lambda x: x, x) for key, x in self._live_state.items()}
        weights = [p for p in parameters_by_id(optimizer).values() if p.requires_grad]
        moments = [x for x in jax.tree.leaves(list(self._state.values())) if isinstance(x, Tensor)]
        self._weights = [(x, _copy(_local(x), on_host)) for x in weights if not x.is_meta]
        self._moments = [(x, _copy(_local(x), on_host)) for x in moments]

    @torch.no_grad()
    def has_moved(self) -> bool:
        return not all(_local(x).to(copy.device).equal(copy) for x, copy in self._weights)

    @torch.no_grad()
    def restore(self) -> None:
        for x, copy in self._weights + self._moments:
            _local(x).copy_(copy)
        self._live_state.clear()
        self._live_state.update(self._state)


def _local(x: Tensor) -> Tensor:
    return x.to_local() if is_dtensor(x) else x


def _copy(x: Tensor, on_host: bool) -> Tensor:
    return x.to("cpu", copy=True) if on_host else x.clone()
