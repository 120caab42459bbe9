"""The process groups that the caller names: who shares each parameter, and the pipeline."""

from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from typing import Any

import torch.distributed as dist
from torch import Tensor

ParamToGroups = Mapping[Any, Sequence["dist.ProcessGroup"]]
Shards = tuple["dist.ProcessGroup", ...]  # the groups that a plain parameter is split over


class Groups:
    def __init__(
        self,
        param_to_pgs: ParamToGroups | None = None,
        pipeline_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        if not isinstance(param_to_pgs, Mapping | None):
            raise TypeError("param_to_pgs must map parameters to lists of process groups.")
        self._mapping = param_to_pgs or {}  # kept, so that the ids below stay theirs
        self.shards_of: dict[int, Shards] = {}
        for parameter, groups in self._mapping.items():
            if not isinstance(parameter, Tensor) or not isinstance(groups, Sequence):
                raise TypeError(
                    "param_to_pgs must map parameters to lists of process groups, but maps a "
                    f"{type(parameter).__name__} to a {type(groups).__name__}."
                )
            self.shards_of[id(parameter)] = tuple(groups)
        listed = [shards for shards in dict.fromkeys(self.shards_of.values()) if shards]
        for shards in listed:
            for group in shards:
                _check_group("param_to_pgs", group)
            if len(set(shards)) < len(shards):
                raise ValueError("param_to_pgs lists a group twice for one parameter.")
        if pipeline_group is not None:
            _check_group("pipeline_group", pipeline_group)
        self.pipeline = pipeline_group
        # Ranks may list their parameters in different orders, yet must meet in the same one.
        self.shards = sorted(listed, key=_meeting_order)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.are_given:
            raise TypeError("Process groups can't be pickled. Save the state_dict instead.")
        return Groups, (self._mapping,)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Groups":
        """The copies of the parameters are split over the same groups."""
        return Groups({deepcopy(p, memo): x for p, x in self._mapping.items()}, self.pipeline)

    def following(self, old_ids: Sequence[int], parameters: Iterable[Tensor]) -> "Groups":
        """For parameters that have changed. One that replaces a shard must not pass for a copy."""
        groups, new_ids = Groups(self._mapping, self.pipeline), set(map(id, parameters))
        has_lost_a_shard = any(self.shards_of.get(i) for i in set(old_ids) - new_ids)
        if has_lost_a_shard and new_ids - set(old_ids) - groups.shards_of.keys():
            raise ValueError(
                "A parameter that param_to_pgs lists was replaced by one that it doesn't. Add the "
                "new parameters to that dict, with no group for those that are copies."
            )
        return groups

    @property
    def are_given(self) -> bool:
        return bool(self.shards) or self.pipeline is not None

    @staticmethod
    def of(
        param_to_pgs: ParamToGroups | None, pipeline_group: "dist.ProcessGroup | None"
    ) -> "Groups":
        unused = param_to_pgs is None and pipeline_group is None
        return NO_GROUPS if unused else Groups(param_to_pgs, pipeline_group)


def _meeting_order(shards: Shards) -> tuple[int, list[int], str]:
    """Entries with several groups tie, and so keep their order: no rank can tell the others'."""
    if len(shards) > 1:
        return len(shards), [], ""
    return 1, dist.get_process_group_ranks(shards[0]), shards[0].group_name


def _check_group(name: str, group: object) -> None:
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"{name} needs process groups that include this rank, got {group!r}.")


NO_GROUPS = Groups()
