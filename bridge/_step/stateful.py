"""A step with a history: that of `Clipper`, the wrapper and the callbacks."""

import logging
from functools import partial
from typing import Any

import jax.numpy as jnp
import torch
from torch import Tensor

from funclip._base.states import NormWindow
from funclip._observe.blame import bad_update_cause, streak_error
from funclip._steps.limits import PreviewRule, StepRule
from funclip._transforms.moving_in import is_fresh, moved_in
from funclip.bridge._compat.torch_amp import Scaling
from funclip.bridge._compat.torch_tensors import check_not_traced
from funclip.bridge._grads.gradients import Gradients
from funclip.bridge._ranks.loss import mean_loss
from funclip.bridge._step.binding import Binding
from funclip.bridge._step.fused import Fused
from funclip.bridge._step.moments import usual_norm
from funclip.bridge._step.preview import preview_vectors
from funclip.bridge._step.report import blame, holding_nan, log_step
from funclip.bridge._step.step import Step
from funclip.bridge._xla.calls import Vector, running_on

UNSCALED = Scaling()


class StatefulStep(Step):
    """`run` leaves the gradients and the history as they were if it raises, but for a streak.

    Args:
        optimizer: the one whose step follows, for `stabilize` to preview.
        fused: the optimizers that may take the factor and the verdict into their own step.
    """

    def __init__(
        self,
        binding: Binding,
        optimizer: Any = None,
        scaling: Scaling = UNSCALED,
        fused: Fused | None = None,
    ) -> None:
        check_not_traced()
        self.parameters = binding.follow()
        self.binding, self.history, self.settings = binding, binding.history, binding.settings
        self.optimizer, self.scaling = optimizer, scaling
        self.is_by_norm = binding.policy.bounds_norm and not binding.general
        # A fused step would scale a group that is set aside too.
        self.fused, self.may_fold = fused, self.is_by_norm and not binding.policy.groups
        super().__init__(binding.decider, binding.gradients(self.parameters))

    @torch.no_grad()
    def run(
        self, loss: Any = None, ignore_zero: bool = False, number: int | None = None
    ) -> tuple[Tensor, bool]:
        """The unscaled norm, and whether to step.

        Args:
            ignore_zero: a norm of 0 moves no state.
            number: the step's, for incidents, if a trainer counts them.
        """
        binding, history, gradients = self.binding, self.history, self.gradients
        if gradients.shape_only is not None:
            return gradients.shape_only, True
        self._check()
        plan = binding.agreed_plan(self.parameters)
        gradients.stages = plan.counts()  # the other stages may only now be known
        given = self._rule_inputs(loss)
        history.float64 = gradients.float64
        if gradients.device != history.device:  # the model has moved
            history.device = gradients.device
            history.put(history.state, history.inner)

        self.measure(plan.by_leaf, self.scaling.scale)
        self.decide(history.state, **self.scaling._asdict(), **given)
        is_skipped = self._must_skip()
        error = self._explain_skip() if is_skipped else None
        inner = self._apply_all_(is_skipped)

        norm = self.norm()
        if ignore_zero and norm == 0:
            binding.may_move_in = True  # a checkpointer made the state that it is about to fill
            return norm, True
        history.state, history.inner, binding.has_stepped = self.state, inner, True
        self._report(number)
        if error is not None:
            raise error
        return norm, not is_skipped

    def _report(self, number: int | None) -> None:
        binding, every = self.binding, self.settings.log_every
        if binding.buffers is not None:
            binding.buffers.settle(self.skipped)
        count = self.history.count_step() if every or binding.watch else 0
        if every and count % every == 0:
            log_step(count, self.history.metrics())
        if binding.watch is not None:
            binding.watch.add(self, number or count, binding.measured_names, binding.is_sgd())

    def _check(self) -> None:
        binding, gradients = self.binding, self.gradients
        if binding.general:
            binding.general.check(gradients)
        elif not self.is_by_norm:
            binding.elementwise.check(partial(binding.gradients, self.parameters), self._named())
        if self.scaling.scale is not None and torch.float16 in gradients.dtypes:
            # Only a fused step unscales in float32, and it takes one factor for all.
            is_global = self.may_fold and not binding.policy.grouping.tells_parts_apart
            folds = is_global and self.fused and self.fused.takes(gradients)
            if not folds or gradients.shared_slots():
                raise ValueError(
                    "float16 gradients can't be unscaled: keep the weights in float32."
                )

    def _rule_inputs(self, loss: Any) -> dict[str, Vector]:
        gradients, groups = self.gradients, self.settings.groups
        given: dict[str, Vector] = {}
        if self.settings.loss_rule is not None:
            given["value"] = mean_loss(loss, gradients.norms_device, groups.pipeline is not None)
        if isinstance(rule := self.binding.policy.rule, PreviewRule):
            if self.binding.may_move_in:
                self._move_in()
            with_lengths, scale = isinstance(rule, StepRule), self.scaling.scale
            given |= preview_vectors(gradients, self.optimizer, scale, groups, with_lengths)
        return given

    def _move_in(self) -> None:
        """Before the first step of `stabilize`, inherit the limit of an optimizer that has run."""
        self.binding.may_move_in, history = False, self.history
        old = history.state.clip_state
        with running_on(history.device, history.float64):
            if not (isinstance(old.rule_state, NormWindow) and is_fresh(old.rule_state)):
                return
            size = usual_norm(self.gradients, self.optimizer)
            if size is not None or self.binding.is_old_run:
                known = jnp.asarray(size) if size else None
                new = old._replace(rule_state=moved_in(old.rule_state, known, is_scaled=True))
                history.put(history.state._replace(clip_state=new), None)

    def _must_skip(self) -> bool:
        """The one place where a verdict is read. A device's is left unread wherever it can be."""
        settings, policy = self.settings, self.binding.policy
        if not (self.is_on_host or settings.raising):
            is_judged = policy.skip_rule is not None or self.scaling.found_inf is not None
            may_skip = settings.can_skip and (is_judged or not policy.is_trusted)
            if not may_skip or (self.fused and self.fused.take_verdict(self)):
                return False
        if settings.error_if_nonfinite:
            self.check_finite(self._local_names())
        if self.verdict.bad_limit:
            raise ValueError("The schedule or rule gave a negative or NaN limit.")
        return bool(self.verdict.skipped)

    def _explain_skip(self) -> Exception | None:
        most = self.settings.max_skips
        if not (most or self.verdict.bad_update):
            return None
        state = self.history.read(self.state)
        streak = int(state.skip_state.skipped_streak)
        if most and streak >= most:
            culprits = blame(self.gradients, self.order, self._local_names())
            return streak_error(streak, state, culprits, holding_nan(self._named()))
        if self.verdict.bad_update and streak.bit_count() == 1:
            cause = bad_update_cause(holding_nan(self._named()))
            logging.getLogger("funclip").warning("Steps skipped in a row: %d. %s", streak, cause)
        return None

    def _apply_all_(self, is_skipped: bool) -> Any:
        """Returns the state of a transformation on the general path."""
        binding, scale, inner = self.binding, self.scaling.scale, None
        if self.is_by_norm:
            if not (is_skipped or (self.may_fold and self.fused and self.fused.take_factor(self))):
                self.apply_()
        elif scale is not None or binding.policy.groups:
            self.gradients.unscale_(self.factor)
        if binding.general:
            inner = binding.general.apply_(self, self.history.inner)
        elif not self.is_by_norm:
            self.state = binding.elementwise.apply_(
                self, partial(binding.gradients, self.parameters)
            )
        if scale is not None and len(binding.parts.slots) < len(self.parameters):
            # Those that are set aside are gradients of the scaled loss too.
            measured = set(binding.parts.slots)
            aside = [p for i, p in enumerate(self.parameters) if i not in measured]
            factor = torch.stack([1 / scale, torch.ones_like(scale)])[:, None]
            Gradients(aside, [p.grad for p in aside], self.history.float64).scale_(factor)
        return inner

    def _named(self) -> dict[str, Tensor]:
        return {self.binding.names[i]: self.parameters[i] for i in self.binding.parts.slots}

    def _local_names(self) -> list[str]:
        return list(self.binding.parts.names(self.binding.names))
