"""An optax transformation, with its state, over the gradients of torch parameters."""

from collections.abc import Mapping
from typing import Any

import jax
import optax
import torch
import torch.distributed as dist
from torch import Tensor

from funclip._clipper import Transformation
from funclip.bridge import _checkpoint
from funclip.bridge._dlpack import jax_device, running_on
from funclip.bridge._fast import FastPath
from funclip.bridge._general import GeneralPath
from funclip.bridge._gradients import Gradients, home_device, is_wide, owned
from funclip.bridge._groups import Groups, ParamToGroups
from funclip.bridge._parameters import Parameters, named_parameters


class Clipper:
    """Runs a transformation on the gradients of torch parameters, in place.

    A funclip clipper takes the fast path. Any other optax transformation works too, at the cost of
    a copy of the gradients.

    Args:
        model_or_parameters: a module, or parameters with or without their names.
        transformation: such as `funclip.clip_by_global_norm(1.0)`.
        error_if_nonfinite: raise, with gradients and state untouched, if the norm is NaN or inf.
        param_to_pgs: for each plain parameter that is a shard, the groups that it is split over.
        pipeline_group: a group with one rank of each pipeline stage.

    Example:
        >>> model = torch.nn.Linear(2, 1, bias=False)
        >>> clipper = bridge.Clipper(model, funclip.clip_by_global_norm(1.0))
        >>> model(torch.tensor([3.0, 4.0])).backward()
        >>> clipper(), clipper.metrics()["clip_scale"]
        (tensor(5.), tensor(0.2000))
    """

    def __init__(
        self,
        model_or_parameters: Parameters,
        transformation: optax.GradientTransformation,
        *,
        error_if_nonfinite: bool = False,
        param_to_pgs: ParamToGroups | None = None,
        pipeline_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        if not isinstance(transformation, optax.GradientTransformation):
            raise TypeError(
                "transformation must be an optax transformation, such as "
                f"funclip.clip_by_global_norm(1.0), got {transformation!r}."
            )
        named = named_parameters(model_or_parameters, stacklevel=2)
        self._names, self._parameters = list(named), list(named.values())
        self._groups = Groups(param_to_pgs, pipeline_group)
        self._error_if_nonfinite = error_if_nonfinite
        self._stages: list[int] | None = None
        self._wide = is_wide(self._parameters)
        self._path = self._choose_path(transformation, named)
        self._device = home_device(self._parameters)
        with torch.no_grad(), running_on(self._device, self._wide):
            self._state = self._placed(self._path.init(self._parameters))

    def __call__(self) -> Tensor:
        """Clip in place, and return the norm before clipping."""
        with torch.no_grad():
            gradients = self._gradients()
            norms = gradients.norms(self._path.order)
            norm = owned(norms.total)
            if self._error_if_nonfinite:
                gradients.raise_if_nonfinite(norm, self._path.order, self._names)
            with running_on(self._device, self._wide):
                self._state = self._path.clip_(self._parameters, gradients, norms, self._state)
        return norm

    def metrics(self) -> dict[str, Tensor]:
        """What the last call did, as scalar tensors. See `funclip.metrics`."""
        with running_on(self._device, self._wide):
            return {name: owned(x) for name, x in self._path.metrics(self._state).items()}

    def state_dict(self) -> dict[str, Any]:
        return _checkpoint.save(self._state)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume from `state_dict`. One that doesn't fit is refused, and nothing changes."""
        self._state = self._placed(_checkpoint.load(state_dict, self._state, self._device))

    def _choose_path(
        self, transformation: optax.GradientTransformation, named: Mapping[str, Tensor]
    ) -> FastPath | GeneralPath:
        count = len(named)
        if not isinstance(transformation, Transformation):
            positional = self._names == [str(i) for i in range(count)]
            return GeneralPath(transformation, None if positional else self._names)
        recipe, start = transformation.recipe, 0
        self._wide |= recipe.float64
        if recipe.scope == "leaf" or recipe.track_leaves:
            stages = self._groups.stage_names(named)
            self._stages = [len(names) for names in stages]
            if self._groups.pipeline is not None:
                start = sum(self._stages[: self._groups.pipeline.rank()])
        return FastPath(recipe, sum(self._stages or [count]), slice(start, start + count))

    def _gradients(self) -> Gradients:
        gradients = Gradients(
            self._parameters, self._groups, stages=self._stages, float64=self._wide
        )
        self._path.check(gradients)
        self._wide = gradients.dtype.itemsize == 8
        if gradients.device != self._device:  # the model has moved
            self._device = gradients.device
            self._state = self._placed(self._state)
        return gradients

    def _placed(self, state: Any) -> Any:
        with running_on(self._device):
            return jax.device_put(state, jax_device(self._device))
