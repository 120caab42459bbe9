"""An optax transformation, with its state, over the gradients of torch parameters."""

from collections.abc import Mapping
from typing import Any

import optax
import torch
import torch.distributed as dist
from torch import Tensor, nn

from funclip._observe.log_lines import log_interval
from funclip.bridge._distributed.groups import Groups, ParamToGroups
from funclip.bridge._engine.engine import Engine
from funclip.bridge._engine.options import Options
from funclip.bridge._grads.parameters import Owner, Parameters, named_parameters


class Clipper:
    """Runs a transformation on the gradients of torch parameters, in place.

    A funclip clipper takes the fast path. Any other optax transformation works too, at the cost of
    a copy of the gradients.

    Args:
        model_or_parameters: a module, whose parameters are looked up on each call; or
            parameters, with or without their names.
        transformation: such as `funclip.clip_by_global_norm(1.0)`.
        error_if_nonfinite: raise, with gradients and state untouched, if the norm is NaN or inf.
        param_to_pgs: for each plain parameter that is a shard, the groups that it is split over.
        pipeline_group: a group with one rank of each pipeline stage.
        log_every: log every so many steps. 0 is off; by default `FUNCLIP_LOG_GRAD_NORM` decides.
        restart_on_mismatch: load the state of another clipper, and start anew what doesn't fit.

    Notes:
        - On the fast path a None gradient has norm zero. `.grad` stays the same tensor, but
          gradients that share memory and need different changes are each given their own.
        - Any other transformation, a chain included, runs whole in XLA on a dict of the gradients
          by name, or a list if they have none. None gradients enter as zeros and stay None; sparse,
          expanded and sharded ones are refused. The norm returned is the 2-norm.
        - Ranks compare their settings at the first call, and all raise if they differ in the order,
          the clipper or skipping. Per-leaf clippers and `track_leaves` need the same parameters in
          the same order on all ranks of a group. With `param_to_pgs` or a pipeline, all ranks must
          make such a clipper together. If you replace a shard that `param_to_pgs` lists, add the
          new one to that dict.
        - A negative or NaN limit from a schedule is a ValueError where the host waits. Elsewhere it
          zeroes the gradients, or the wrapper skips the step, and `clip_threshold` is NaN. A
          schedule is compiled once, so it won't see a variable that changes later.

    Examples:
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
        log_every: int | None = None,
        restart_on_mismatch: bool = False,
    ) -> None:
        groups = Groups(param_to_pgs, pipeline_group)
        options = Options(
            transformation,
            log_interval("log_every", log_every),
            restart_on_mismatch,
            error_if_nonfinite=bool(error_if_nonfinite),
        )
        if isinstance(model_or_parameters, nn.Module):
            owner: Owner = model_or_parameters
        else:
            owner = named_parameters(model_or_parameters, stacklevel=2)
        self._engine = Engine(owner, options, groups)

    @torch.compiler.disable
    def __call__(self) -> Tensor:
        """Clip in place, and return the norm before clipping."""
        return self._engine.clip().norm

    @torch.compiler.disable
    def metrics(self) -> dict[str, Tensor]:
        """What the last call did, as scalar tensors. See `funclip.metrics`."""
        return self._engine.metrics()

    def leaf_norms(self) -> dict[str, Tensor]:
        """Each gradient's last norm before clipping, by name. Needs `track_leaves=True`."""
        return self._engine.leaf_norms()

    def state_dict(self) -> dict[str, Any]:
        return self._engine.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume from `state_dict`. One that doesn't fit is refused, and nothing changes."""
        self._engine.state = self._engine.load(state_dict)
