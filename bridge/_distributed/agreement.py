"""Settings that shape the collectives must match on all ranks, or a step would hang."""

from typing import NamedTuple

import torch.distributed as dist

from funclip._steps.policy import Policy
from funclip.bridge._distributed.groups import Groups
from funclip.bridge._grads.gradients import Gradients

Ranks = tuple[int, ...]


class Agreement(NamedTuple):
    """What a step must measure. All ranks do whatever any of them needs."""

    reports_norm: bool
    by_part: bool
    stages: list[dict[str, str | None]]  # for each pipeline stage, the label of each part by name

    @property
    def labels(self) -> list[str | None]:
        return [label for stage in self.stages for label in stage.values()]

    def stage_sizes(self, label: str | None = None) -> list[int]:
        """How many parts each stage has, or has with one label."""
        return [len(x) if label is None else list(x.values()).count(label) for x in self.stages]

    def own_parts(self, groups: Groups, label: str | None = None) -> range:
        """This stage's share of those."""
        sizes = self.stage_sizes(label)
        stage = groups.pipeline.rank() if groups.pipeline and len(sizes) > 1 else 0
        return range(sum(sizes[:stage]), sum(sizes[: stage + 1]))


class _Proposal(NamedTuple):
    wanted: Agreement
    settings: dict[str, object]
    counts: dict[Ranks, list[tuple[int, int]]]  # of sharded and other parameters, in each group


def agree(gradients: Gradients, groups: Groups, wanted: Agreement, policy: Policy) -> Agreement:
    """All ranks call this together. If their policies need different collectives, all raise."""
    settings = {
        "norm_type": policy.order.p,
        "the kind of clipper": (type(policy.grouping).__name__, policy.bounds_norm),
        "skipping": policy.skip_rule is not None,
        "skip_loss_above": policy.loss_rule is not None,
        "the groups": tuple((label, x.bounds_norm) for label, x in policy.groups.items()),
    }
    by_rank = gradients.exchange(_Proposal(wanted, settings, _counts(gradients, groups)))
    for name in settings:
        values = {rank: by_rank[rank].settings[name] for rank in sorted(by_rank)}
        if len(set(values.values())) > 1:
            raise ValueError(f"All ranks must clip alike, but by rank, {name} is {values}.")
    by_part = any(proposal.wanted.by_part for proposal in by_rank.values())
    if by_part:
        _check_same_parameters(by_rank)
    stages = wanted.stages
    if groups.pipeline is not None:
        ranks = dist.get_process_group_ranks(groups.pipeline)
        stages = [by_rank[rank].wanted.stages[0] for rank in ranks]
    reports_norm = any(proposal.wanted.reports_norm for proposal in by_rank.values())
    return Agreement(reports_norm, by_part, stages)


def _counts(gradients: Gradients, groups: Groups) -> dict[Ranks, list[tuple[int, int]]]:
    split_over = [groups.shards_of.get(id(p), ()) for p in gradients.parameters]
    counts: dict[Ranks, list[tuple[int, int]]] = {}
    for shards in groups.shards:
        for group in shards:
            ranks = tuple(dist.get_process_group_ranks(group))
            counts.setdefault(ranks, []).append((split_over.count(shards), split_over.count(())))
    return counts


def _check_same_parameters(by_rank: dict[int, _Proposal]) -> None:
    for ranks in {ranks for proposal in by_rank.values() for ranks in proposal.counts}:
        counts = [by_rank[rank].counts.get(ranks) for rank in ranks if rank in by_rank]
        if any(count != counts[0] for count in counts):
            raise ValueError(
                "To clip or track leaf by leaf, the ranks of a group must list the same "
                f"parameters in the same order, but they have (sharded, other) counts {counts}. "
                "An empty parameter can stand for a missing shard."
            )
