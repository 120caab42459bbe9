"""Brings each step's loss to the core's healing, and does what that says."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from funclip._healing.policy import Healing, held_metrics
from funclip._incidents.trial import Trial
from funclip.bridge._compat.torch_modules import Call, Watcher, watch
from funclip.bridge._distributed.collectives import rank
from funclip.bridge._engine.engine import Engine
from funclip.bridge._grads.arriving import Arriving
from funclip.bridge._grads.devices import is_host
from funclip.bridge._healing.weights import Copy, Weights

# Their steps are in proportion to the rate, and they keep no copy of the weights.
_TORCHS = "Adadelta Adafactor Adagrad Adam AdamW Adamax Muon NAdam RAdam RMSprop SGD SparseAdam"


class Driver(Watcher):
    """The earlier weights are in place only within a pass, so nothing else can see them.

    A trainer's callback says where a pass is. In a plain loop it is each outermost call of one of
    the model's modules, in training mode and with gradients.
    """

    def __init__(self, engine: Engine, watches_calls: bool) -> None:
        if engine.model is None:
            raise ValueError("heal needs the model. Pass model=model.")
        if engine.binding.groups.pipeline is not None:
            raise ValueError("heal needs the loss on every rank, which a pipeline doesn't have.")
        check_can_go_back(engine.owner)
        self._engine = engine
        self._model: nn.Module = engine.model
        self._watches_calls = watches_calls
        self._weights = Weights(engine, engine.model)
        self._unwatch: Any = None
        self._has_begun = False
        self.start(rate_factor=1.0)

    def start(self, rate_factor: float) -> None:
        """Anew, as after a resume."""
        self.healing = Healing(self._weights, rank() == 0, rate_factor)
        self.held: dict[str, float] = {}  # the metrics of the last step, if healing skipped it
        self.trial: Trial | None = None  # that the last step ended
        self._step = 0
        self._unread: tuple[int, Arriving[Tensor]] | None = None
        self._present: Copy | None = None
        self._swapped: set[int] = set()  # the parameters and modules that have earlier weights
        self._outermost: Call | None = None
        self._has_had_pass = False
        self._watch_calls(not self._has_begun)

    def judge(self, step: int, loss: Tensor) -> bool:
        """Whether to skip the step. `loss` is the mean of all ranks."""
        healing = self.healing
        self._step = step
        self.end_pass()
        is_earlier = healing.earlier is not None
        if self._watches_calls and (is_earlier or not self._has_begun) and not self._has_had_pass:
            raise RuntimeError(
                "heal saw no call of the model in training mode before this step, so it can't try "
                "other weights. Call the model itself, and compile that, not a function around it."
            )
        if not self._has_begun:
            self._weights.reserve()
        self._has_begun = True
        self._has_had_pass = False
        self._weights.wait_for_copy()
        self.trial = None
        if healing.is_in_trial:
            self.trial = healing.judge(step, float(loss))
            self.held = held_metrics(is_earlier, self.trial)
        else:
            is_skipped = self._follow(step, loss) or healing.is_in_trial
            self.held = held_metrics(False, None) if is_skipped else {}
        if (
            healing.is_in_trial
            and self._present is None
            and not self._weights.fits(healing.earlier)
        ):
            self.start(healing.rate_factor)  # other parameters train now
            return False
        if not healing.is_in_trial:
            self._present = None
        self._watch_calls(healing.earlier is not None)
        return bool(self.held)

    def metrics(self) -> dict[str, float]:
        return self.held | {"rate_factor": self.healing.rate_factor}

    def end_step(self) -> None:
        if self.trial is not None and self.trial.gave_up:
            raise RuntimeError(f"funclip: {self.trial}")
        self.healing.copy_if_due(self._step)

    @contextmanager
    def lowered_rate(self) -> Iterator[None]:
        """Only for the step itself, so that no scheduler or checkpoint sees it."""
        factor = self.healing.rate_factor
        optimizer: Any = self._engine.owner
        groups = optimizer.param_groups if factor < 1 else []
        rates = [group["lr"] for group in groups]
        try:
            for group in groups:
                group["lr"] = group["lr"] * factor
            yield
        finally:
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate

    def begin_pass(self, module: nn.Module | None = None) -> None:
        """Of the whole model, or of one of its modules."""
        if (earlier := self.healing.earlier) is None:
            return
        self._present = self._present or self._weights.copy(None)
        module = self._model if module is None else module
        for part in module.modules():
            if reshard := getattr(part, "reshard", None):
                reshard()  # FSDP2 may still hold whole weights, after an evaluation
        self._swapped = set(map(id, [*module.modules(), *module.parameters()]))
        self._weights.put({key: x for key, x in earlier.items() if key[0] in self._swapped})

    def end_pass(self) -> None:
        if self._swapped and self._present is not None:
            self._weights.put({k: x for k, x in self._present.items() if k[0] in self._swapped})
            self._swapped = set()

    def before(self, call: Call) -> None:
        if self._outermost is not None:
            return
        self._outermost = call
        if call.module.training and torch.is_grad_enabled():
            self._has_had_pass = True
            self.begin_pass(call.module)

    def after(self, call: Call, output: Any) -> None:
        if call is self._outermost:
            self._outermost = None
            self.end_pass()

    def _follow(self, step: int, loss: Tensor) -> bool:
        """An accelerator's loss is read a step late, while it has that step to work on."""
        device = self._engine.state.device
        if is_host(device):
            return self.healing.follow(step, float(loss), may_skip=True)
        unread = self._unread
        self._unread = step, Arriving(loss, device)
        if unread is not None:
            its_step, its_loss = unread
            self.healing.follow(its_step, float(its_loss.wait()), may_skip=False)
        if self.healing.is_in_trial:
            self._unread = None
        return False

    def _watch_calls(self, is_needed: bool) -> None:
        if self._unwatch is not None:
            self._unwatch()
        is_needed = is_needed and self._watches_calls
        self._unwatch = watch(self._model.modules(), self) if is_needed else None


def check_can_go_back(owner: Any) -> None:
    for optimizer in getattr(owner, "optimizers", [owner]):
        cls = type(optimizer)
        package = ".".join(cls.__module__.split(".")[:2])
        is_torchs = package == "torch.optim" and cls.__name__ in _TORCHS.split()
        is_known = is_torchs or package in ("bitsandbytes.optim", "transformers.optimization")
        if not is_known or any(group.get("lr") is None for group in optimizer.param_groups):
            raise ValueError(
                f"heal can't go back under {cls.__name__}, which may keep its own copy of the "
                "weights, or set its own rate. It works with torch's usual optimizers, with "
                "bitsandbytes', and with transformers' Adafactor at a given rate."
            )
