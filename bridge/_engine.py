"""A transformation and its state, bound to a list of parameters."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import jax
import optax
import torch
from torch import Tensor

from funclip._clipper import Transformation
from funclip._trees import PyTree
from funclip.bridge import _checkpoint
from funclip.bridge._dlpack import jax_device, running_on
from funclip.bridge._fast import FastPath
from funclip.bridge._general import GeneralPath
from funclip.bridge._gradients import Gradients, home_device, is_wide, owned
from funclip.bridge._groups import Groups
from funclip.bridge._report import log_step, raise_if_nonfinite


class Engine:
    """What `Clipper` and the optimizer wrapper share."""

    def __init__(
        self,
        named: Mapping[str, Tensor],
        transformation: optax.GradientTransformation,
        groups: Groups,
    ) -> None:
        self.names, self.parameters, self.groups = list(named), list(named.values()), groups
        self.transformation = transformation
        self.device, self.wide = home_device(self.parameters), is_wide(self.parameters)
        self.all_names = self.names  # with those of other pipeline stages, if they are tracked
        self._step: int | None = None
        self.stages: list[int] | None = None
        self.path = self._choose_path(transformation, named)
        with self.running():
            self.state = self.placed(self.path.init(self.parameters))

    def following(self, named: Mapping[str, Tensor]) -> "Engine":
        """The engine for these parameters, which may have been replaced or added to."""
        if list(map(id, named.values())) == list(map(id, self.parameters)):
            return self
        if len(named) != len(self.parameters):
            self.check_can_grow()
        new = Engine(named, self.transformation, self.groups)
        new.restore(new.path.carry_over(self.state, new.state))
        return new

    def check_can_grow(self) -> None:
        if self.path.remembers_leaves(self.state):
            raise ValueError(
                "The transformation keeps a history for each parameter, so none can be added. "
                "List them all from the start; those without a gradient cost nothing."
            )

    def load(self, saved: object, like: PyTree) -> PyTree:
        self.wide |= is_wide(self.parameters)  # the model may have been converted since
        return _checkpoint.load(saved, like, self.device, self.wide)

    @contextmanager
    def running(self) -> Iterator[None]:
        """JAX is in 64-bit mode only if the norm is, so that rules behave as they do in JAX."""
        with torch.no_grad(), running_on(self.device, self.wide):
            yield

    @torch.no_grad()
    def gradients(self) -> Gradients:
        gradients = Gradients(self.parameters, self.groups, stages=self.stages, float64=self.wide)
        self.path.check(self.names, gradients)
        self.wide = gradients.dtype.itemsize == 8
        if gradients.device != self.device:  # the model has moved
            self.device = gradients.device
            self.state = self.placed(self.state)
        return gradients

    def clip_(self, error_if_nonfinite: bool = False) -> Tensor:
        gradients = self.gradients()
        with self.running():
            norms = gradients.norms(self.path.order)
            norm = owned(norms.total)
            if error_if_nonfinite:
                raise_if_nonfinite(norm, gradients, self.path.order, self.names)
            self.state = self.path.clip_(gradients, norms, self.state)
        return norm

    def metrics(self) -> dict[str, Tensor]:
        with self.running():
            return {name: owned(x) for name, x in self.path.metrics(self.state).items()}

    def leaf_norms(self) -> dict[str, Tensor]:
        with self.running():
            return self.path.leaf_norms(self.state, self.all_names)

    def log(self, every: int, metrics: Callable[[], Mapping[str, Tensor]]) -> None:
        if not every:
            return
        # Counted on the host, so that only the steps that are logged wait for the device.
        self._step = self.path.step_count(self.state) if self._step is None else self._step + 1
        if self._step % every == 0:
            log_step(self._step, metrics())

    def restore(self, state: PyTree) -> None:
        self.state, self._step = self.placed(state), None

    def placed(self, state: PyTree) -> PyTree:
        with running_on(self.device):
            return jax.device_put(state, jax_device(self.device))

    def _choose_path(
        self, transformation: optax.GradientTransformation, named: Mapping[str, Tensor]
    ) -> FastPath | GeneralPath:
        count = len(named)
        if not isinstance(transformation, Transformation):
            positional = self.names == [str(i) for i in range(count)]
            return GeneralPath(transformation, None if positional else self.names)
        recipe, start = transformation.recipe, 0
        self.wide |= recipe.float64
        if recipe.scope in ("leaf", "unit") or recipe.track_leaves:
            stages = self.groups.stage_names(named)
            self.stages = [len(names) for names in stages]
            if self.groups.pipeline is not None:
                start = sum(self.stages[: self.groups.pipeline.rank()])
                self.all_names = [f"{i}/{name}" for i, names in enumerate(stages) for name in names]
        return FastPath(recipe, sum(self.stages or [count]), slice(start, start + count))
