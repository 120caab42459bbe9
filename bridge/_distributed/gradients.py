"""Step 2, combine: gradients that are spread over ranks, whose norms torch gathers and adds up."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from funclip._base.order import ABSENT, MAXIMUM, Order
from funclip._steps.limits import Factor
from funclip.bridge._compat.torch_optim import is_updated_in_backward
from funclip.bridge._compat.torch_tensors import is_fsdp1, is_left_out_of_ddp
from funclip.bridge._distributed.collectives import all_gather, gather_objects, is_distributed
from funclip.bridge._distributed.dtensor import MeshGradients
from funclip.bridge._distributed.groups import Groups, Shards
from funclip.bridge._grads.devices import Vector, upload
from funclip.bridge._grads.gradients import Gradients, Grads, PartNorms, T, any_float64, is_dtensor
from funclip.bridge._grads.stacks import Stacks


def collect(
    parameters: Sequence[Tensor],
    groups: Groups,
    grads: Grads | None = None,
    float64: bool = False,
    stacks: Stacks | None = None,
) -> Gradients:
    """The parameters' gradients, or `grads` in their place. No rank is asked anything yet."""
    if grads is None:
        grads = [p.grad for p in parameters]
    if is_distributed():
        gradients = DistributedGradients(parameters, grads, float64, stacks, groups)
        if gradients.meshes or gradients.refusal or groups.are_given:
            return gradients
    return Gradients(parameters, grads, float64, stacks)


class _Section(NamedTuple):
    """Gradients that meet in the same process groups."""

    slots: list[int]
    # Each group, and which gradients it splits. Its ranks hold copies of the others.
    groups: list[tuple["dist.ProcessGroup", Tensor | None]]  # None if it splits all
    is_alike_on_all_ranks: bool  # ranks may hold any number of plain shards


class DistributedGradients(Gradients):
    """The collectives follow the parameters, since gradients may be None. All ranks call together.

    Attributes:
        meshes: the DTensors, by their mesh.
        plain: the slots of the other gradients, by the groups that they are split over.
        refusal: why no norm can be taken. Clipping by value needs none.
    """

    def __init__(
        self,
        parameters: Sequence[Tensor],
        grads: Grads,
        float64: bool,
        stacks: Stacks | None,
        groups: Groups,
    ) -> None:
        float64 = float64 or any_float64(parameters)  # as on the ranks that have their gradients
        super().__init__(parameters, grads, float64, stacks)
        self.groups, self.refusal = groups, ""
        self.plain: dict[Shards, list[int]] = {shards: [] for shards in (*groups.shards, ())}
        by_mesh = defaultdict(list)
        for slot, parameter in enumerate(parameters):
            if is_dtensor(parameter):
                by_mesh[parameter.device_mesh].append(slot)
            elif is_dtensor(grads[slot]):
                raise ValueError("A plain parameter has a DTensor gradient. Make both the same.")
            else:
                self.plain[groups.shards_of.get(id(parameter), ())].append(slot)
                self.refusal = self.refusal or _why_it_must_be_listed(parameter, groups)
        self.meshes = [
            MeshGradients(slots, parameters, grads, mesh)
            for mesh, slots in by_mesh.items()
            if mesh.get_coordinate() is not None
        ]
        if len(self.meshes) < len(by_mesh) and groups.pipeline is None:
            self.refusal = (
                "A parameter is on a mesh that lacks this rank. If the meshes are stages of one "
                "model, pass a pipeline_group that has one rank of each."
            )

    def summed(self) -> list[Tensor | None]:
        return [self._sums.get(slot, grad) for slot, grad in enumerate(self.local)]

    def norms(
        self,
        order: Order,
        by_part: bool = False,
        *,
        of: Grads | None = None,
        loss_scale: Tensor | None = None,
        stage_sizes: Sequence[int] = (),
    ) -> PartNorms:
        """The same on every rank. In total, each stage has two: the replicated, and the sharded."""
        if self.refusal:
            raise ValueError(self.refusal)
        of = self.summed() if of is None else of
        # Unscaled before the ranks meet, since their scales may differ.
        local = self._measure(order, self.as_parts(of) if by_part else of, loss_scale, each=True)
        norms, is_sharded = self._across_shards(local, order, by_part)
        if not by_part:
            totals = [_total(norms.where(x, ABSENT), order) for x in (~is_sharded, is_sharded)]
            norms, is_sharded = torch.cat(totals), self._upload([False, True])
        if (pipeline := self.groups.pipeline) is None:
            return PartNorms(norms, is_sharded)
        sizes = stage_sizes if by_part else [2] * pipeline.size()
        return _across_stages(norms, is_sharded, sizes, pipeline)

    def exchange(self, value: T) -> dict[int, T]:
        by_rank = {dist.get_rank(): value}
        for group in self._every_group():
            gathered = gather_objects(by_rank, group)
            by_rank = {rank: x for known in gathered for rank, x in known.items()}
        return by_rank

    def largest(self, value: Tensor) -> Tensor:
        for group in self._every_group():
            value = all_gather(value.float().reshape(1), group).amax()
        return value

    def unscale_(self, factor: Factor[Vector]) -> None:
        self.scale_(factor)
        sums = [self._sums.get(slot) for slot in range(len(self.local))]
        Gradients(self.parameters, sums, self.float64, self.stacks).scale_(factor)

    def clamp_(self, limit: float | Vector) -> None:
        before = {slot: total.clone() for slot, total in self._sums.items()}
        if before:
            self.separate_()
        super().clamp_(limit)
        for slot, after in self._sums.items():  # a term shrinks in the ratio that its sum does
            if (term := self.local[slot]) is not None:
                term.mul_(torch.where(before[slot] == after, 1, after / before[slot]))

    def _across_shards(self, local: Tensor, order: Order, by_part: bool) -> tuple[Tensor, Tensor]:
        """From this rank's norms to those of the whole parts, and which of them are sharded."""
        stacks = self.stacks if by_part else None

        def norms_of(slots: list[int], in_total: bool) -> Tensor:
            norms = local[self._upload(_parts(slots, stacks))]
            return _total(norms, order) if in_total else norms

        # Replicated gradients ride along, so that ranks agree even if one has a NaN or a None.
        replicated = norms_of(self.plain[()], in_total=not by_part)
        combined, masks, slots = [], [], []
        for section in self._sections:
            norms = norms_of(section.slots, in_total=not (by_part or section.is_alike_on_all_ranks))
            is_sharded = torch.zeros_like(norms, dtype=torch.bool)
            for group, splits in section.groups:
                is_split = torch.ones_like(is_sharded) if splits is None else splits
                if splits is not None and stacks is not None:
                    is_split = splits[self._upload(_owners(section.slots, stacks))]
                by_rank = all_gather(torch.cat([norms, replicated]), group)
                as_shards = order.combine(by_rank[:, : len(norms)], 0, torch)
                as_copies, replicated = MAXIMUM.norm(by_rank, 0, torch).tensor_split([len(norms)])
                norms, is_sharded = as_shards.where(is_split, as_copies), is_sharded | is_split
            combined.append(norms)
            masks.append(is_sharded)
            slots += section.slots
        norms = torch.cat([*combined, replicated])
        is_sharded = torch.cat([*masks, torch.zeros_like(replicated, dtype=torch.bool)])
        if not by_part:
            return norms, is_sharded
        # Back in the parameters' order. Those on a mesh that lacks this rank stay absent.
        parts = (self._upload(_parts(slots + self.plain[()], stacks)),)
        norms = torch.full_like(local, ABSENT).index_put(parts, norms)
        return norms, torch.zeros_like(local, dtype=torch.bool).index_put(parts, is_sharded)

    def _every_group(self) -> list["dist.ProcessGroup"]:
        groups = [group for mesh in self.meshes for group in mesh.groups.values()]
        groups += [group for shards in self.plain for group in shards]
        return groups if self.groups.pipeline is None else [*groups, self.groups.pipeline]

    def _upload(self, values: np.ndarray | list[bool]) -> Tensor:
        return upload(np.asarray(values), self.norms_device)

    @property
    def _sums(self) -> dict[int, Tensor]:
        """Of the gradients that are Partial, by slot."""
        return self._settled[0]

    @property
    def _sections(self) -> list[_Section]:
        return self._settled[1]

    @cached_property
    def _settled(self) -> tuple[dict[int, Tensor], list[_Section]]:
        """The first collectives are here."""
        values = list(self.local)
        sections = [
            _Section(mesh.slots, list(mesh.settle(values, self.norms_device)), True)
            for mesh in self.meshes
        ]
        sections += [
            _Section(slots, [(group, None) for group in shards], False)
            for shards, slots in self.plain.items()
            if shards
        ]
        sums = {i: x for i, x in enumerate(values) if x is not None and x is not self.local[i]}
        return sums, sections


def _parts(slots: list[int], stacks: Stacks | None) -> np.ndarray:
    if stacks is None:
        return np.array(slots, int)
    return np.array([part for slot in slots for part in stacks.ranges[slot]], int)


def _owners(slots: list[int], stacks: Stacks) -> np.ndarray:
    """For each of their parts, the position in `slots` of its gradient."""
    return np.arange(len(slots)).repeat([len(stacks.ranges[slot]) for slot in slots])


def _across_stages(
    norms: Tensor, is_sharded: Tensor, sizes: Sequence[int], pipeline: "dist.ProcessGroup"
) -> PartNorms:
    """Those of all stages, one after the other."""
    sent = torch.stack([norms, is_sharded.to(norms.dtype)])
    sent = torch.nn.functional.pad(sent, (0, max(1, *sizes) - len(norms)))
    stages = zip(all_gather(sent, pipeline), sizes, strict=True)
    norms, flags = torch.cat([stage[:, :size] for stage, size in stages], dim=1)
    return PartNorms(norms, flags == 1)


def _why_it_must_be_listed(parameter: Tensor, groups: Groups) -> str:
    """Empty for a plain parameter that param_to_pgs lists, or may leave out."""
    if is_fsdp1(parameter) and id(parameter) not in groups.shards_of:
        return (
            "These are FSDP1 shards, whose norm would cover this rank alone. Pass "
            "param_to_pgs={p: [model.process_group] for p in model.parameters()} (an empty list "
            "under NO_SHARD), or use fully_shard."
        )
    if groups.shards_of or not is_left_out_of_ddp(parameter) or dist.get_world_size() == 1:
        return ""
    if not parameter.requires_grad or is_updated_in_backward(parameter):
        return ""
    # Nothing tells torchrec's sharded tables from those that it copies. The caller must.
    return (
        f"DDP leaves out a parameter of shape {tuple(parameter.shape)}, as it does torchrec's "
        "dense tables, so each rank may have a norm of its own. On every rank, list the shards "
        "with the group that they are split over: param_to_pgs={p: [dist.group.WORLD] for p in "
        "shards}. If all are copies, list them with no group: {p: [] for p in copies}."
    )


def _total(norms: Tensor, order: Order) -> Tensor:
    return order.combine(torch.cat([norms, norms.new_full((1,), ABSENT)]), 0, torch)[None]
