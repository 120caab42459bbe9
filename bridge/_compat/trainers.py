"""The trainers and training engines around an optimizer.

Only the call stack shows most of them. And a Hugging Face Trainer's callbacks aren't given each
loss, or a say in what it logs and saves, so those methods are patched. Lightning has no hook at the
point where it clips, and neither trainer has a way to skip a step.
"""

import math
import sys
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

from funclip.bridge._compat.torch_amp import is_stepped_on_overflow

HIDDEN = "keeps the gradients to itself, so funclip can't clip them. Use its own clipping."
GRAD_NORM = "_get_grad_norm"  # the method in which the Trainer measures the gradients itself
AFTER_CLOSURE = "_after_closure"  # in which Lightning's precision plugin runs the hooks, and clips
OLDEST = {"transformers": (4, 57), "trl": (0, 24), "lightning": (2, 4)}
_ZERO = "deepspeed.runtime.zero", "deepspeed.runtime.bf16_optimizer"


def check_versions(trainer: object) -> None:
    """Of the packages that its classes come from."""
    packages = {cls.__module__.partition(".")[0] for cls in type(trainer).__mro__}
    for package in sorted(packages & OLDEST.keys()):
        version = sys.modules[package].__version__
        if is_older(package, OLDEST[package]):
            oldest = ".".join(map(str, OLDEST[package]))
            raise ValueError(f"funclip needs {package} {oldest} or later, and this is {version}.")


def is_older(package: str, than: tuple[int, int]) -> bool:
    return tuple(map(int, sys.modules[package].__version__.split(".")[:2])) < than


def check_not_hiding(optimizer: Any) -> None:
    if hasattr(optimizer, "original_optimizer") and hasattr(optimizer, "pre_step"):
        raise ValueError(
            "An Opacus optimizer makes its gradients inside `step`, after they would be clipped. "
            "Wrap the plain optimizer, and give the wrapper to Opacus."
        )
    if type(optimizer).__module__.startswith("deepspeed.runtime"):
        raise ValueError(f"DeepSpeed {HIDDEN}")


def check_not_under_zero() -> None:
    """ZeRO gives an optimizer unmarked slices of the weights."""
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    if any(str(module).startswith(_ZERO) for module in modules):
        raise RuntimeError(f"DeepSpeed {HIDDEN}")


def check_no_trainer_clips() -> None:
    if trainer := calling("Trainer", "transformers"):
        check_max_grad_norm(trainer.args.max_grad_norm)
    if trainer := calling("Trainer", "lightning", "pytorch_lightning"):
        check_gradient_clip_val(trainer.gradient_clip_val)


def check_max_grad_norm(limit: float | None) -> None:
    if 0 < (limit or 0) < math.inf:
        raise ValueError(
            f"max_grad_norm is {limit}, so the Trainer would clip first, and hide every spike. "
            "Pass max_grad_norm=0 to TrainingArguments."
        )


def check_gradient_clip_val(limit: float | None) -> None:
    if limit:
        raise ValueError("gradient_clip_val is set, so Lightning would clip too. Unset it.")


def tell_accelerate_of_overflow() -> None:
    """It takes a scaler's call of `step` for a step that was taken, and moves the schedule."""
    if optimizer := calling("AcceleratedOptimizer", "accelerate"):
        optimizer._accelerate_step_called = False


def pass_over_step(accelerated: Any) -> None:
    """All that the `step` of Accelerate's optimizer does, but for the step itself."""
    if (scaler := getattr(accelerated, "scaler", None)) is None:
        return
    scale = scaler.get_scale()
    scaler.update()
    has_overflowed = scaler.get_scale() < scale
    accelerated._is_overflow = has_overflowed and not is_stepped_on_overflow(accelerated.optimizer)


def calling(name: str, *packages: str) -> Any:
    """The nearest object on the call stack that is of the class `name` from one of `packages`."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_varnames[:1] != ("self",):
            continue
        caller = frame.f_locals.get("self")
        for cls in type(caller).__mro__:
            if cls.__name__ == name and cls.__module__.partition(".")[0] in packages:
                return caller
    return None


def is_writing_logs(lightning_trainer: Any) -> bool:
    """Whether what is logged at the end of this batch will reach the loggers."""
    return lightning_trainer._logger_connector.should_update_logs


class _Patch(partial):
    """A method of one object, replaced by `function(original, *arguments)`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self.args[0],)  # a copy of the object is not patched


def patch(owner: object, name: str, function: Callable[..., Any]) -> None:
    method = getattr(owner, name)  # a run that was interrupted has left its patch
    setattr(owner, name, _Patch(function, method.args[0] if isinstance(method, _Patch) else method))


def unpatch(owner: object) -> None:
    for name, method in list(vars(owner).items()):
        if isinstance(method, _Patch):
            delattr(owner, name)
            if getattr(owner, name, None) != method.args[0]:  # someone else had patched it first
                setattr(owner, name, method.args[0])
