"""Training engines whose gradients never reach `.grad` whole, and so can't be clipped here."""

import traceback
from typing import Any

HIDDEN = "keeps the gradients to itself, so funclip can't clip them. Use its own clipping."
_ZERO = "deepspeed.runtime.zero", "deepspeed.runtime.bf16_optimizer"


def check_not_hiding(optimizer: Any) -> None:
    if hasattr(optimizer, "original_optimizer") and hasattr(optimizer, "pre_step"):
        raise ValueError(
            "An Opacus optimizer makes its gradients inside `step`, after they would be clipped. "
            "Wrap the plain optimizer, and give the wrapper to Opacus."
        )
    if type(optimizer).__module__.startswith("deepspeed.runtime"):
        raise ValueError(f"DeepSpeed {HIDDEN}")


def check_not_under_zero() -> None:
    """ZeRO gives an optimizer unmarked slices of the weights. Only the call stack shows that."""
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    if any(str(module).startswith(_ZERO) for module in modules):
        raise RuntimeError(f"DeepSpeed {HIDDEN}")
