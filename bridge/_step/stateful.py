"""A step with a history: that of `Clipper`, the wrapper and the callbacks."""

import logging
from functools import partial
from typing import Any

import torch
from torch import Tensor

from funclip._base.order import EUCLIDEAN
from funclip._observe.blame import streak_error
from funclip._observe.incidents import RUNNING_STATISTICS
from funclip.bridge._compat.torch_amp import Scaling
from funclip.bridge._compat.torch_tensors import check_not_traced
from funclip.bridge._grads.gradients import Gradients
from funclip.bridge._ranks.gradients import gather
from funclip.bridge._ranks.loss import mean_loss
from funclip.bridge._step.binding import Binding
from funclip.bridge._step.fused import Fused
from funclip.bridge._step.report import blame, holding_nan, log_step, rank
from funclip.bridge._step.step import Step
from funclip.bridge._xla.calls import Vector

UNSCALED = Scaling()


class StatefulStep(Step):
    """`run` leaves the gradients and the history as they were if it raises, but for a streak.

    Args:
        fused: the optimizers that may take the factor and the verdict into their own step.
        only_clamps: for a limit on values, don't read the gradients again to see what it did.
    """

    def __init__(
        self,
        binding: Binding,
        scaling: Scaling = UNSCALED,
        fused: Fused | None = None,
        only_clamps: bool = False,
    ) -> None:
        check_not_traced()
        self.parameters = binding.follow()
        self.binding, self.history, self.settings = binding, binding.history, binding.settings
        self.scaling, self.only_clamps = scaling, only_clamps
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
        given = self._further_inputs(loss)
        history.float64 = gradients.float64
        if gradients.device != history.device:  # the model has moved
            history.device = gradients.device
            history.put(history.state, history.inner)

        self.measure(plan.by_leaf, self.scaling.scale)
        self.decide(history.state, **self.scaling._asdict(), **given)
        is_skipped = self._must_skip()
        error = self._stall_error() if is_skipped and self._may_have_stalled() else None
        inner = self._apply_all_(is_skipped)

        norm = self.norm()
        if ignore_zero and norm == 0:
            return norm, True
        history.state, history.inner, binding.has_stepped = self.state, inner, True
        self._report(number)
        if error is not None:
            raise error
        return norm, not is_skipped

    def _report(self, number: int | None) -> None:
        binding, every = self.binding, self.settings.log_every
        if binding.buffers is not None:
            binding.buffers.repair()
        count = self.history.count_step() if every or binding.watch else 0
        if every and count % every == 0:
            log_step(count, self.history.metrics())
        if binding.watch is not None:
            binding.watch.add(
                self,
                number or count,
                binding.measured_names,
                binding.is_sgd(),
                keeps_buffers=binding.buffers is not None,
            )
        elif self.is_read and self.settings.can_skip and rank() == 0:
            self._warn()

    def _warn(self) -> None:
        """Without incidents, of two things that the user would not otherwise learn."""
        binding, norm = self.binding, self.verdict.grad_norm
        binding.pinned.read(norm)
        if binding.warns_of_skips and self.verdict.skipped and self.scaling.found_inf is None:
            binding.warns_of_skips = False
            logging.getLogger("funclip").warning(
                "funclip: a step was skipped, since its gradient norm was %.3g. To be told of the "
                "next ones, pass incidents=True. %s",
                norm,
                "" if binding.buffers else RUNNING_STATISTICS,
            )

    def _check(self) -> None:
        binding, gradients = self.binding, self.gradients
        binding.policy.check_limits_unchanged()
        if binding.in_backward is not None:
            binding.in_backward.check(self._named())
            binding.in_backward = None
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

    def _further_inputs(self, loss: Any) -> dict[str, Vector]:
        gradients, groups = self.gradients, self.settings.groups
        given: dict[str, Vector] = {}
        if self.settings.loss_rule is not None:
            given["value"] = mean_loss(loss, gradients.norms_device, groups.pipeline is not None)
        if self.binding.has_aside and self.settings.can_skip:
            aside = gather(self._aside(), groups, None, gradients.float64)
            given["aside"] = aside.norms(EUCLIDEAN, by_leaf=False, scale=self.scaling.scale)
        return given

    def _must_skip(self) -> bool:
        """The one place where a verdict is read. A device's is left unread wherever it can be."""
        settings, policy, history = self.settings, self.binding.policy, self.history
        history.longest_streak += 1
        may_raise = settings.error_if_nonfinite or self._may_have_stalled()
        if not (self.is_on_host or may_raise):
            is_judged = policy.skip_rule is not None or self.scaling.found_inf is not None
            may_skip = settings.can_skip and (is_judged or not policy.is_trusted)
            if not may_skip or (self.fused and self.fused.take_verdict(self)):
                return False
        if settings.error_if_nonfinite:
            self.check_finite(self._local_names())
        if self.verdict.bad_limit:
            raise ValueError("The schedule or rule gave a negative or NaN limit.")
        if not self.verdict.skipped:
            history.longest_streak = 0
        return bool(self.verdict.skipped)

    def _may_have_stalled(self) -> bool:
        most = self.settings.max_skips
        return most is not None and self.history.longest_streak >= most

    def _stall_error(self) -> Exception | None:
        state = self.history.read(self.state)
        self.history.longest_streak = streak = int(state.skip_state.skipped_streak)
        if not self._may_have_stalled():
            return None
        culprits = blame(self.gradients, self.order, self._local_names())
        return streak_error(streak, state, culprits, holding_nan(self._named()))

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
        elif self.only_clamps:
            self.gradients.clamp_(self.limits[0])
        elif not self.is_by_norm:
            self.state = binding.elementwise.apply_(
                self, partial(binding.gradients, self.parameters)
            )
        if scale is not None and binding.has_aside:  # those are gradients of the scaled loss too
            aside = self._aside()
            factor = torch.stack([1 / scale, torch.ones_like(scale)])[:, None]
            Gradients(aside, [p.grad for p in aside], self.history.float64).scale_(factor)
        return inner

    def _aside(self) -> list[Tensor]:
        measured = set(self.binding.parts.slots)
        return [p for i, p in enumerate(self.parameters) if i not in measured]

    def _named(self) -> dict[str, Tensor]:
        return {self.binding.names[i]: self.parameters[i] for i in self.binding.parts.slots}

    def _local_names(self) -> list[str]:
        return list(self.binding.parts.names(self.binding.names))
