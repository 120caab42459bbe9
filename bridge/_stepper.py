"""Get an optimizer's gradients ready for its step: unscale, clip and judge, from one norm."""

from collections.abc import Callable
from operator import is_
from typing import Any

import jax
import jax.numpy as jnp
import optax
import torch
from torch import Tensor

from funclip._blame import streak_error
from funclip._checks import check_size
from funclip._decide import Limit
from funclip._metrics import skip_metrics
from funclip._skip import Judge
from funclip.bridge import _checkpoint
from funclip.bridge._apply import scale_
from funclip.bridge._dlpack import on_host, to_jax, to_torch
from funclip.bridge._engine import Engine
from funclip.bridge._fast import FastPath
from funclip.bridge._fused import Fused
from funclip.bridge._gradients import owned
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
        self.optimizer, self.transformation = optimizer, transformation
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
        old, now = self._engine, self.parameters()
        if len(now) == len(old.parameters) and all(map(is_, now, old.parameters)):
            return old
        named = optimizer_parameters(self.optimizer)
        if list(map(id, named.values())) != list(map(id, old.parameters)):
            if len(named) != len(old.parameters):
                self.check_can_grow()
            self._engine = new = Engine(named, self.transformation, old.groups)
            new.restore(new.path.carry_over(old.state, new.state))
        return self._engine

    def check_can_grow(self) -> None:
        if self._engine.path.remembers_leaves(self._engine.state):
            raise ValueError(
                "The transformation keeps a history for each parameter, so none can be added. "
                "List them all from the start; those without a gradient cost nothing."
            )

    def prepare(self, scale: Tensor | None, found_inf: Tensor | None) -> tuple[Tensor, bool]:
        """The unscaled norm, and whether to step. `scale` and `found_inf` are a GradScaler's."""
        engine = self.engine()
        path, gradients = engine.path, engine.gradients()
        with engine.running():
            folds = isinstance(path, FastPath) and path.has_factor and self.fused.takes(gradients)
            if scale is not None and torch.float16 in gradients.dtypes and not folds:
                raise ValueError(
                    "float16 gradients can't be unscaled: keep the weights in float32."
                )
            unscale = None if scale is None else 1 / scale.to(engine.device).reshape(())
            norms = gradients.norms(path.order, unscale=unscale)
            self.loss_scale = None if scale is None else scale.clone().reshape(())

            skipped, skip_state = None, self.skip_state
            if self.skips or found_inf is not None:
                spoiled = False if found_inf is None else to_jax(found_inf.to(engine.device).any())
                skip_state = self._judge(norms.total, spoiled, engine.placed(skip_state))
                skipped = skip_state.skipped
            error = None  # made before clipping changes the gradients, and raised after it
            if self.max_streak and (streak := int(skip_state.skipped_streak)) >= self.max_streak:
                detail = blame(gradients, path.order, engine.names)
                error = streak_error(streak, float(norms.total), detail)
            # A fused optimizer on an accelerator skips by itself, and the host need not know.
            blind = folds and not on_host(engine.device)
            go_on = skipped is None or blind or not to_torch(skipped)

            if isinstance(path, FastPath) and path.has_factor:
                factor, state = path.decide(gradients, norms, engine.state)
                folded = (
                    folds and go_on and self.fused.fold(factor, scale, skipped if blind else None)
                )
                if go_on and not folded:
                    scale_(gradients.kinds, factor, unscale=unscale)
            else:
                if unscale is not None:
                    gradients.unscale_(unscale)
                state = path.clip_(gradients, norms, engine.state)
            engine.state = (
                state if skipped is None else path.forget_if(skipped, engine.state, state)
            )
            self.skip_state, norm = skip_state, owned(norms.total)
        if error is not None:
            raise error
        return norm, go_on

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
            state = engine.placed(_checkpoint.load(saved, state, engine.device))

        def commit() -> None:
            engine.restore(state["clip_state"])
            self.skip_state = state["skip_state"]

        return commit
