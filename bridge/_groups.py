"""The process groups that the caller names: who shares each parameter, and the pipeline."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from funclip.bridge._collectives import gather_objects

ParamToGroups = Mapping[Any, Sequence["dist.ProcessGroup"]]
Spread = tuple["dist.ProcessGroup", ...]


class Groups:
    def __init__(
        self,
        param_to_pgs: ParamToGroups | None = None,
        pipeline_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        if not isinstance(param_to_pgs, Mapping | None):
            raise TypeError("param_to_pgs must map parameters to lists of process groups.")
        self._mapping = param_to_pgs or {}  # kept, so that the ids below stay theirs
        self.spread_of: dict[int, Spread] = {}
        for parameter, groups in self._mapping.items():
            if not isinstance(parameter, Tensor) or not isinstance(groups, Sequence):
                raise TypeError(
                    "param_to_pgs must map parameters to lists of process groups, but maps a "
                    f"{type(parameter).__name__} to a {type(groups).__name__}."
                )
            self.spread_of[id(parameter)] = tuple(groups)
        spreads = [spread for spread in dict.fromkeys(self.spread_of.values()) if spread]
        for spread in spreads:
            for group in spread:
                _check_group("param_to_pgs", group)
            if len(set(spread)) < len(spread):
                raise ValueError("param_to_pgs lists a group twice for one parameter.")
        if pipeline_group is not None:
            _check_group("pipeline_group", pipeline_group)
        self.pipeline = pipeline_group
        # Ranks may list their parameters in different orders, yet must meet in the same one.
        self.spreads = sorted(
            spreads,
            key=lambda s: (len(s), dist.get_process_group_ranks(s[0]) if len(s) == 1 else []),
        )

    def stage_names(self, parameters: Mapping[str, Tensor]) -> list[list[str]]:
        """Every stage's names. Per-leaf work also needs the ranks' leaves to match, so check."""
        spreads = [self.spread_of.get(id(p), ()) for p in parameters.values()]
        counts = [
            gather_objects((spreads.count(spread), spreads.count(())), group)
            for spread in self.spreads
            for group in spread
        ]
        names = list(parameters)
        stages = [names] if self.pipeline is None else gather_objects(names, self.pipeline)
        for found in counts:
            if len(set(found)) > 1:
                raise ValueError(
                    "To clip or track leaf by leaf, the ranks of a group must list the same "
                    f"parameters in the same order, but they have (sharded, other) counts {found}. "
                    "An empty parameter can stand for a missing shard."
                )
        return stages


def is_fsdp1(parameter: Tensor) -> bool:
    """FSDP1 marks its rank-local parameters in no public way."""
    marks = vars(parameter)
    return "_fsdp_flattened" in marks or "_is_flat_param" in marks


def _check_group(name: str, group: object) -> None:
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"{name} needs process groups that include this rank, got {group!r}.")
