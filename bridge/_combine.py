"""Step 2, combine: torch moves norms between ranks, and XLA adds them up."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.distributed as dist
from jax import Array
from torch import Tensor

from funclip._order import ABSENT, MAXIMUM, Order
from funclip.bridge._collectives import all_gather
from funclip.bridge._dlpack import to_jax, to_torch, upload
from funclip.bridge._dtensor import MeshGradients, is_dtensor
from funclip.bridge._groups import Groups, Spread, is_fsdp1
from funclip.bridge._measure import bucket, combine_segments


class Round(NamedTuple):
    """One gather: these columns, of which those marked are shards and the others copies."""

    group: "dist.ProcessGroup"
    columns: Tensor
    sharded: Tensor


class Layout:
    """Which ranks hold which gradients. It follows the parameters, since gradients may be None.

    Norms travel in columns. Given `stages`, the number of leaves in each pipeline stage, every leaf
    has a column. Otherwise plain tensors with the same groups share one, and ranks may then hold
    different numbers of them.
    """

    def __init__(
        self,
        parameters: Sequence[Tensor],
        grads: Sequence[Tensor | None],
        groups: Groups,
        stages: Sequence[int] | None,
    ) -> None:
        self.pipeline, self.stages = groups.pipeline, stages
        self.columns = np.arange(len(parameters))
        self.size = bucket(len(parameters) + len(groups.spreads) + 1, 256)
        self.has_foreign = False  # a DTensor of which this rank holds no part
        self.rounds: list[Round] = []
        self.meshes: list[MeshGradients] = []
        self.plain: dict[Spread, list[int]] = {spread: [] for spread in (*groups.spreads, ())}
        self.is_local = not (dist.is_available() and dist.is_initialized())
        if not self.is_local:
            self._sort(parameters, grads, groups)
            self.is_local = not (self.meshes or groups.spreads or self.pipeline is not None)
        if self.is_local and stages is None:
            self.columns[:] = 0
        elif stages is None:
            for column, (spread, slots) in enumerate(self.plain.items(), len(parameters)):
                self.columns[slots] = column
                self.plain[spread] = [column]

    def _sort(
        self, parameters: Sequence[Tensor], grads: Sequence[Tensor | None], groups: Groups
    ) -> None:
        on_mesh: dict[Any, list[int]] = defaultdict(list)
        for slot, parameter in enumerate(parameters):
            spread = groups.spread_of.get(id(parameter))
            if is_dtensor(parameter):
                on_mesh[parameter.device_mesh].append(slot)
            elif is_dtensor(grads[slot]):
                raise ValueError("A plain parameter has a DTensor gradient. Make both the same.")
            elif spread is None and is_fsdp1(parameter):
                raise ValueError(
                    "These are FSDP1 shards, whose norm would cover this rank alone. Pass "
                    "param_to_pgs={p: [model.process_group] for p in model.parameters()} (an empty "
                    "list under NO_SHARD), or use fully_shard."
                )
            else:
                self.plain[spread or ()].append(slot)
        for mesh, slots in on_mesh.items():
            if mesh.get_coordinate() is not None:
                self.meshes.append(MeshGradients(slots, parameters, grads, mesh))
            else:
                self.has_foreign = True

    def check_complete(self) -> None:
        if self.has_foreign and self.pipeline is None:
            raise ValueError(
                "A parameter is on a mesh that lacks this rank. If the meshes are stages of one "
                "model, pass a pipeline_group that has one rank of each."
            )

    def settle(self, values: list[Tensor | None], device: torch.device) -> None:
        """Plan the rounds. The first collectives are here, so all checks must come before."""

        def add(group: "dist.ProcessGroup", columns: list[int], sharded: Tensor) -> None:
            # Replicated tensors ride along, so that ranks agree even if one has a NaN or a None.
            copies = self.plain[()]
            index = upload(np.array(columns + copies, np.int64), device)
            self.rounds.append(
                Round(group, index, torch.cat([sharded, sharded.new_zeros(len(copies))]))
            )

        for mesh in self.meshes:
            for group, sharded in mesh.settle(values, device):
                add(group, mesh.slots, sharded)
        for spread, columns in self.plain.items():
            for group in spread:
                add(group, columns, torch.ones(len(columns), dtype=torch.bool, device=device))

    def combine(self, local: Array, order: Order) -> tuple[Array | np.ndarray, Array | np.ndarray]:
        """The norms of whole columns, the same on every rank, and which of them are sharded."""
        if self.is_local:
            return local, np.zeros(self.size, bool)
        norms = to_torch(local).clone()
        is_sharded = torch.zeros_like(norms, dtype=torch.bool)
        for group, columns, sharded in self.rounds:
            rows = all_gather(norms[columns], group)
            norms[columns] = to_torch(_combine_rows(to_jax(rows), to_jax(sharded), order))
            is_sharded[columns] |= sharded
        if self.pipeline is not None:
            norms, is_sharded = self._join_stages(norms, is_sharded, order, self.pipeline)
        return to_jax(norms), to_jax(is_sharded)

    def _join_stages(
        self, norms: Tensor, is_sharded: Tensor, order: Order, group: "dist.ProcessGroup"
    ) -> tuple[Tensor, Tensor]:
        stages = self.stages
        if stages is None:  # each stage sends its replicated part and its sharded part
            norms = to_torch(combine_segments(to_jax(norms), to_jax(is_sharded.int()), 2, order))
            is_sharded, stages = torch.arange(2, device=norms.device) == 1, [2] * group.size()
        mine = torch.stack([norms, is_sharded.double()])
        mine = torch.nn.functional.pad(mine, (0, max(stages) - len(norms)), value=ABSENT)
        rows = all_gather(mine, group)
        joined = torch.cat([row[:, :count] for row, count in zip(rows, stages, strict=True)], dim=1)
        return joined[0], joined[1] == 1


@partial(jax.jit, static_argnames="order")
def _combine_rows(rows: Array, sharded: Array, order: Order) -> Array:
    return jnp.where(sharded, jax.vmap(order.combine, 1)(rows), jax.vmap(MAXIMUM.norm, 1)(rows))
