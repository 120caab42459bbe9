"""Step 2, combine: gradients that are spread over ranks, whose norms torch gathers and adds up."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from funclip._base.order import ABSENT, MAXIMUM, Order
from funclip.bridge._compat.torch_optim import is_updated_in_backward
from funclip.bridge._compat.torch_tensors import is_fsdp1, is_left_out_of_ddp
from funclip.bridge._grads.gradients import Gradients, has_float64, is_dtensor
from funclip.bridge._ranks.collectives import all_gather, gather_objects
from funclip.bridge._ranks.dtensor import MeshGradients
from funclip.bridge._ranks.groups import Groups, Shards
from funclip.bridge._xla.calls import Vector
from funclip.bridge._xla.routes import upload


def gather(
    parameters: Sequence[Tensor],
    groups: Groups,
    grads: Sequence[Tensor | None] | None = None,
    float64: bool = False,
    raising: int = 0,
) -> Gradients:
    """This call's gradients. See `DistributedGradients` for `raising`."""
    grads = [p.grad for p in parameters] if grads is None else grads
    if dist.is_available() and dist.is_initialized():
        spread = DistributedGradients(parameters, grads, float64, groups, raising)
        if spread.meshes or spread.fault or groups.shards or groups.pipeline is not None:
            return spread
    return Gradients(parameters, grads, float64)


class Section(NamedTuple):
    """Gradients that meet in the same groups, and which of them each group shards."""

    slots: list[int]
    rounds: list[tuple["dist.ProcessGroup", Tensor | bool]]


class DistributedGradients(Gradients):
    """The collectives follow the parameters, since gradients may be None. All ranks call together.

    Args:
        raising: stands for the settings under which this rank raises, and asks others for names.
    """

    def __init__(
        self,
        parameters: Sequence[Tensor],
        grads: Sequence[Any],
        float64: bool,
        groups: Groups,
        raising: int,
    ) -> None:
        float64 = float64 or has_float64(parameters)  # as on the ranks that have their gradients
        super().__init__(parameters, grads, float64)
        self.groups, self.raising = groups, raising
        self.fault = ""  # why no norm can be taken
        self.plain: dict[Shards, list[int]] = {shards: [] for shards in (*groups.shards, ())}
        on_mesh: dict[Any, list[int]] = defaultdict(list)
        for slot, parameter in enumerate(parameters):
            if is_dtensor(parameter):
                on_mesh[parameter.device_mesh].append(slot)
                continue
            if is_dtensor(grads[slot]):
                raise ValueError("A plain parameter has a DTensor gradient. Make both the same.")
            if (shards := groups.shards_of.get(id(parameter))) is None and is_fsdp1(parameter):
                self.fault = (
                    "These are FSDP1 shards, whose norm would cover this rank alone. Pass "
                    "param_to_pgs={p: [model.process_group] for p in model.parameters()} (an empty "
                    "list under NO_SHARD), or use fully_shard."
                )
            elif not groups.shards_of and _may_differ_by_rank(parameter):
                self.fault = (
                    f"DDP leaves out a parameter of shape {tuple(parameter.shape)}, as it does "
                    "torchrec's dense tables, so each rank may have a norm of its own. On every "
                    "rank, list the shards with the group that they are split over: "
                    "param_to_pgs={p: [dist.group.WORLD] for p in shards}. If all are copies, list "
                    "them with no group: {p: [] for p in copies}."
                )
            self.plain[shards or ()].append(slot)
        self.meshes = [
            MeshGradients(slots, parameters, grads, mesh)
            for mesh, slots in on_mesh.items()
            if mesh.get_coordinate() is not None
        ]
        if len(self.meshes) < len(on_mesh) and groups.pipeline is None:
            self.fault = (
                "A parameter is on a mesh that lacks this rank. If the meshes are stages of one "
                "model, pass a pipeline_group that has one rank of each."
            )

    def summed(self) -> list[Tensor | None]:
        return [self._sums.get(slot, grad) for slot, grad in enumerate(self.local)]

    def norms(
        self,
        order: Order,
        by_leaf: bool,
        of: Sequence[Tensor | None] | None = None,
        scale: Tensor | None = None,
    ) -> Tensor:
        """Two rows, the same on every rank: the norms, and whether each is of sharded values."""
        if self.fault:
            raise ValueError(self.fault)
        # Unscaled before the ranks meet, since their scales may differ.
        device, of = self.norms_device, self.summed() if of is None else of
        stacks = self.stacks if by_leaf else None
        parts = stacks.split(of, self.parameters) if stacks else of
        local = self._measure(order, True, parts, scale)

        def index(slots: list[int]) -> Tensor:
            found = [part for i in slots for part in stacks.ranges[i]] if stacks else slots
            return upload(np.array(found, int), device)

        def by_part(by_slot: Tensor | bool, slots: list[int]) -> Tensor | bool:
            if not stacks or isinstance(by_slot, bool):
                return by_slot
            counts = [len(stacks.ranges[i]) for i in slots]
            return by_slot[upload(np.arange(len(slots)).repeat(counts), device)]

        def plain(slots: list[int]) -> Tensor:  # in total, ranks may hold any number of them
            return local[index(slots)] if by_leaf else _total(local[index(slots)], order)

        # Replicated tensors ride along, so that ranks agree even if one has a NaN or a None. So do
        # two numbers whose maxima add up to 2**40 only if `raising` is the same on every rank.
        raising = upload(np.array([self.raising, 2.0**40 - self.raising]), device)
        copies, columns, slots = torch.cat([plain(self.plain[()]), raising]), [], []
        for n, section in enumerate(self._settled[1]):
            norms = local[index(section.slots)] if n < len(self.meshes) else plain(section.slots)
            is_sharded = torch.zeros_like(norms, dtype=torch.bool)
            for group, sharded in section.rounds:
                rows = all_gather(torch.cat([norms, copies]), group)
                largest, copies = MAXIMUM.norm(rows, 0, torch).tensor_split([len(norms)])
                shards = order.combine(rows[:, : len(norms)], 0, torch)
                here = torch.zeros_like(is_sharded) | by_part(sharded, section.slots)
                norms, is_sharded = torch.where(here, shards, largest), is_sharded | here
            columns.append(torch.stack([norms, is_sharded.double()]))
            slots += section.slots
        copies, raising = copies.tensor_split([-2])
        table = torch.cat([*columns, torch.stack([copies, torch.zeros_like(copies)])], dim=1)
        if by_leaf:
            found = table
            table = torch.stack([torch.full_like(local, ABSENT), torch.zeros_like(local)])
            table[:, index(slots + self.plain[()])] = found
        else:
            totals = [_total(table[0].where(table[1] == flag, ABSENT), order) for flag in (0, 1)]
            table = torch.stack([torch.cat(totals), upload(np.arange(2.0), device)])
        if (pipeline := self.groups.pipeline) is not None:
            counts = self.stages if by_leaf and self.stages else [2] * pipeline.size()
            table = torch.nn.functional.pad(table, (0, max(1, *counts) - table.shape[1]))
            rows = all_gather(torch.cat([table, raising[:, None]], dim=1), pipeline)
            table = torch.cat([row[:, :n] for row, n in zip(rows, counts, strict=True)], dim=1)
            raising = rows[:, :, -1].amax(0)
        self._raising = raising
        return table

    @property
    def all_ranks_raise(self) -> bool:  # type: ignore[override]
        return bool(self._raising.sum() == 2.0**40)

    def exchange(self, value: Any) -> dict[int, Any]:
        groups = [group for mesh in self.meshes for group in mesh.groups.values()]
        groups += [group for shards in self.plain for group in shards]
        found = {dist.get_rank(): value}
        for group in [*groups, *filter(None, [self.groups.pipeline])]:
            found = {
                rank: x for theirs in gather_objects(found, group) for rank, x in theirs.items()
            }
        return found

    def unscale_(self, factor: Vector) -> None:
        self.scale_(factor)
        values = [self._sums.get(slot) for slot in range(len(self.local))]
        sums = Gradients(self.parameters, values, self.float64)
        sums.stacks = self.stacks
        sums.scale_(factor)

    def clamp_(self, limit: Any) -> None:
        before = {slot: total.clone() for slot, total in self._sums.items()}
        if before:
            self.separate_()
        super().clamp_(limit)
        for slot, after in self._sums.items():  # a term shrinks in the ratio that its sum does
            if (term := self.local[slot]) is not None:
                term.mul_(torch.where(before[slot] == after, 1, after / before[slot]))

    @property
    def _sums(self) -> dict[int, Tensor]:
        return self._settled[0]

    @cached_property
    def _settled(self) -> tuple[dict[int, Tensor], list[Section]]:
        """The sums of Partial gradients, and the plan. The first collectives are here."""
        values = list(self.local)
        sections = [
            Section(mesh.slots, list(mesh.settle(values, self.norms_device)))
            for mesh in self.meshes
        ]
        sections += [
            Section(slots, [(group, True) for group in shards])
            for shards, slots in self.plain.items()
            if shards
        ]
        sums = {i: x for i, x in enumerate(values) if x is not None and x is not self.local[i]}
        return sums, sections


def _may_differ_by_rank(parameter: Tensor) -> bool:
    """Nothing tells torchrec's sharded tables from those that it copies. The caller must."""
    if not is_left_out_of_ddp(parameter) or dist.get_world_size() == 1:
        return False
    return parameter.requires_grad and not is_updated_in_backward(parameter)


def _total(norms: Tensor, order: Order) -> Tensor:
    return order.combine(torch.cat([norms, norms.new_full((1,), ABSENT)]), 0, torch)[None]
