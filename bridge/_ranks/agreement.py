"""Settings that shape the collectives must match on all ranks, or a step would hang."""

from typing import NamedTuple

import torch.distributed as dist

from funclip._steps.policy import Policy
from funclip.bridge._grads.gradients import Gradients
from funclip.bridge._ranks.groups import Groups


class Plan(NamedTuple):
    """What a rank needs of a step. All ranks do whatever any of them needs."""

    measures: bool
    by_leaf: bool
    stages: list[dict[str, str | None]]  # the parts in each pipeline stage, and their groups

    @property
    def labels(self) -> list[str | None]:
        return [label for stage in self.stages for label in stage.values()]

    def counts(self, label: str | None = None) -> list[int]:
        """How many parts each stage has, or has in one group."""
        return [len(x) if label is None else list(x.values()).count(label) for x in self.stages]

    def mine(self, groups: Groups, label: str | None = None) -> slice:
        """This stage's share of those."""
        counts = self.counts(label)
        stage = groups.pipeline.rank() if groups.pipeline and len(counts) > 1 else 0
        return slice(sum(counts[:stage]), sum(counts[: stage + 1]))


def agree(gradients: Gradients, groups: Groups, plan: Plan, policy: Policy) -> Plan:
    """The plan for all ranks. If their policies need different collectives, all raise."""
    settings = {
        "norm_type": policy.order.p,
        "the kind of clipper": (type(policy.grouping).__name__, policy.bounds_norm),
        "skipping": policy.skip_rule is not None,
        "skip_loss_above": policy.loss_rule is not None,
        "the groups": tuple((k, x.bounds_norm) for k, x in policy.groups.items()),
    }
    shards = [groups.shards_of.get(id(p), ()) for p in gradients.parameters]
    counts: dict[tuple[int, ...], list[tuple[int, int]]] = {}
    for their_groups in groups.shards:
        for group in their_groups:
            ranks = tuple(dist.get_process_group_ranks(group))
            counts.setdefault(ranks, []).append((shards.count(their_groups), shards.count(())))
    found = gradients.exchange((plan, settings, counts))
    for name in settings:
        if len(set((by_rank := {r: x[1][name] for r, x in sorted(found.items())}).values())) > 1:
            raise ValueError(f"All ranks must clip alike, but by rank, {name} is {by_rank}.")
    plans = [theirs for theirs, _, _ in found.values()]
    measures, by_leaf = any(p.measures for p in plans), any(p.by_leaf for p in plans)
    for ranks in {ranks for _, _, theirs in found.values() for ranks in theirs} if by_leaf else ():
        listed = [found[rank][2].get(ranks) for rank in ranks if rank in found]
        if listed.count(listed[0]) < len(listed):
            raise ValueError(
                "To clip or track leaf by leaf, the ranks of a group must list the same "
                f"parameters in the same order, but they have (sharded, other) counts {listed}. "
                "An empty parameter can stand for a missing shard."
            )
    if groups.pipeline is None:
        return Plan(measures, by_leaf, plan.stages)
    stages = [found[rank][0].stages[0] for rank in dist.get_process_group_ranks(groups.pipeline)]
    return Plan(measures, by_leaf, stages)
