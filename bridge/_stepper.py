"""Get an optimizer's gradients ready for its step: unscale, clip and judge, from one norm."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
import torch
from jax import Array
from torch import Tensor

from funclip._blame import streak_error
from funclip._checks import check_size
from funclip._combine import Norms
from funclip._decide import Limit
from funclip._metrics import skip_metrics
from funclip._skip import Judge
from funclip._state import SkipState
from funclip._trees import PyTree
from funclip.bridge import _checkpoint
from funclip.bridge._apply import scale_
from funclip.bridge._dlpack import on_host, to_jax, to_torch
from funclip.bridge._engine import Engine
from funclip.bridge._fast import FastPath
from funclip.bridge._fused import Fused
from funclip.bridge._gradients import Gradients, owned
from funclip.bridge._groups import Groups
from funclip.bridge._parameters import optimizer_parameters
from funclip.bridge._report import blame


class Stepper:
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        transformation: optax.GradientTransformation,
        groups: Groups,
        skips: bool,
        skip_above: Limit | None,
        max_consecutive_skips: int | None,
    ) -> None:
        if max_consecutive_skips is not None:
            check_size("max_consecutive_skips", max_consecutive_skips, 1)
        self.optimizer = optimizer
        self.skips, self.max_streak = skips, max_consecutive_skips
        self.fused = Fused(optimizer)
        self._engine = Engine(optimizer_parameters(optimizer), transformation, groups)
        judge = Judge.of(skip_above)
        self._judge = jax.jit(judge.update)
        with self._engine.running():
            self.skip_state = self._engine.placed(judge.init(jnp.zeros(())))
        self.loss_scale: Tensor | None = None

    def parameters(self) -> list[Tensor]:
        return [p for group in self.optimizer.param_groups for p in group["params"]]

    def engine(self) -> Engine:
        """The engine for the parameters that the optimizer has now: trainers add and swap them."""
        if list(map(id, self.parameters())) != list(map(id, self._engine.parameters)):
            self._engine = self._engine.following(optimizer_parameters(self.optimizer))
        return self._engine

    def prepare(
        self, scale: Tensor | None, found_inf: Tensor | None, may_fold: bool
    ) -> tuple[Tensor, bool]:
        """The unscaled norm, and whether to step. `scale` and `found_inf` are a GradScaler's."""
        engine = self.engine()
        gradients = engine.gradients()
        path = engine.path
        folds = (
            may_fold
            and isinstance(path, FastPath)
            and path.has_factor
            and self.fused.takes(gradients)
        )
        if scale is not None and torch.float16 in gradients.dtypes and not folds:
            raise ValueError("float16 gradients can't be unscaled: keep the weights in float32.")
        self.loss_scale = None if scale is None else scale.to(engine.device).reshape(()).clone()
        with engine.running():
            unscale = None if self.loss_scale is None else 1 / self.loss_scale
            norms = gradients.norms(path.order, unscale=unscale)
            verdict = self._verdict(norms, found_inf)
            error = self._streak_error(verdict, gradients, norms)  # while the gradients are intact
            skipped = None if verdict is None else verdict.skipped
            state, go_on = self._clip_(gradients, norms, unscale, skipped, folds)
            if verdict is not None:
                state = path.forget_if(verdict.skipped, engine.state, state)
                self.skip_state = verdict
            engine.state = state
            if error is not None:
                raise error
            return owned(norms.total), go_on

    def _verdict(self, norms: Norms, found_inf: Tensor | None) -> SkipState | None:
        if not self.skips and found_inf is None:
            return None
        spoiled = found_inf is not None and to_jax(found_inf.to(self._engine.device).any())
        return self._judge(norms.total, spoiled, self._engine.placed(self.skip_state))

    def _streak_error(
        self, verdict: SkipState | None, gradients: Gradients, norms: Norms
    ) -> RuntimeError | None:
        if verdict is None or not self.max_streak or verdict.skipped_streak < self.max_streak:
            return None
        detail = blame(gradients, self._engine.path.order, self._engine.names)
        return streak_error(int(verdict.skipped_streak), float(norms.total), detail)

    def _clip_(
        self,
        gradients: Gradients,
        norms: Norms,
        unscale: Tensor | None,
        skipped: Array | None,
        folds: bool,
    ) -> tuple[PyTree, bool]:
        """The clipper's new state, and whether to call the optimizer."""
        path, state = self._engine.path, self._engine.state
        # A fused optimizer on an accelerator skips by itself, and the host need not know.
        blind = folds and not on_host(gradients.device)
        go_on = skipped is None or blind or not to_torch(skipped)
        if not (isinstance(path, FastPath) and path.has_factor):
            if unscale is not None:
                gradients.unscale_(unscale)
            return path.clip_(gradients, norms, state), go_on
        factor, state = path.decide(gradients, norms, state)
        if go_on and not (
            folds and self.fused.fold(factor, self.loss_scale, skipped if blind else None)
        ):
            scale_(gradients.kinds, factor, unscale=unscale)
        return state, go_on

    def metrics(self) -> dict[str, Tensor]:
        found = self.engine().metrics()
        found |= {name: owned(x) for name, x in skip_metrics(self.skip_state).items()}
        return (
            found if self.loss_scale is None else {**found, "loss_scale": self.loss_scale.clone()}
        )

    def state_dict(self) -> dict[str, Any]:
        return _checkpoint.save({"clip_state": self.engine().state, "skip_state": self.skip_state})

    def stage(self, saved: object) -> Callable[[], None]:
        """Check a saved state, and return the function that puts it in place."""
        engine = self.engine()
        state = {"clip_state": engine.state, "skip_state": self.skip_state}
        if saved is not None:
            state = engine.placed(engine.load(saved, state))

        def commit() -> None:
            engine.restore(state["clip_state"])
            self.skip_state = state["skip_state"]

        return commit
