"""Parameters that step during the backward pass. By our step it is too late to clip or skip."""

import weakref
from collections.abc import Mapping

from torch import Tensor

from funclip.bridge._compat.torch_optim import is_updated_in_backward, post_accumulate_hooks
from funclip.bridge._compat.torchrec import fused_tables


class InBackward:
    """Refuses those that bear a mark at once, and those that a hook steps at the first `check`."""

    def __init__(self, named: Mapping[str, Tensor], optimizer: object) -> None:
        fused = set(map(id, fused_tables(optimizer)))
        _refuse([name for name, p in named.items() if id(p) in fused or is_updated_in_backward(p)])
        self._reached = _Reached()
        trained = (p for p in named.values() if p.requires_grad and p.is_leaf)
        hooks = [p.register_post_accumulate_grad_hook(self._reached) for p in trained]
        self._remove_hooks = weakref.finalize(self, lambda: [hook.remove() for hook in hooks])

    def check(self, named: Mapping[str, Tensor]) -> None:
        _refuse([name for name, p in named.items() if self._is_stepped(p)])
        self._remove_hooks()

    def _is_stepped(self, p: Tensor) -> bool:
        has_hook = any(not isinstance(hook, _Reached) for hook in post_accumulate_hooks(p))
        gradient_was_used_up = id(p) in self._reached.ids and p.grad is None
        return is_updated_in_backward(p) or (has_hook and gradient_was_used_up)


class _Reached:
    """A hook that notes the parameters which a backward pass has reached."""

    def __init__(self) -> None:
        self.ids: set[int] = set()

    def __call__(self, parameter: Tensor) -> None:
        self.ids.add(id(parameter))


def _refuse(names: list[str]) -> None:
    if names:
        raise ValueError(
            f"The parameters {names} step during the backward pass, by a fused optimizer or a "
            "hook, so they can't be clipped or skipped here. Leave them out: wrap only the "
            "optimizer of the others, or set them aside by name with funclip.clip_by_group. "
            "torchrec's tables can clip by themselves, with gradient_clipping in fused_params."
        )
