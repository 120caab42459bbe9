"""Embedding input statistics for a torch model, through forward hooks."""

import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from funclip._embedding import log_stats, monitor_interval
from funclip.bridge._compat.torchrec import lookups
from funclip.bridge._grads.parameters import uncompiled

Batch = tuple[Tensor, Tensor, list[int], Tensor | None]  # indices, offsets, tables, weights


class MonitorHandle:
    """`remove()` takes the monitor off, as does the end of a `with` block."""

    def __init__(self, hooks: list[Any]) -> None:
        self._hooks = hooks

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def monitor_embeddings(model: nn.Module, *, every: int | None = None) -> MonitorHandle:
    """Log `embedding_input_stats` for each `nn.Embedding`, `nn.EmbeddingBag` and FBGEMM module.

    It is turned on as `funclip.EmbeddingMonitor` is. When off, no hook is attached.

    Notes:
        - For `nn.Embedding`, a bag is all that lies under one index of the first axis.
          `padding_idx` counts as a row. Under torchrec, each rank logs the tables that it holds.

    Examples:
        >>> model = torch.nn.Embedding(10, 4)
        >>> with bridge.monitor_embeddings(model):
        ...     _ = model(torch.tensor([1, 1, 2]))
    """
    period = monitor_interval(every)
    readers = [(name, m, read) for name, m in _modules(model) if (read := _reader(m))]
    # A rank may hold no shard of any table.
    if not readers and all(lookups(module) is None for module in model.modules()):
        raise ValueError("The model has no nn.Embedding, nn.EmbeddingBag or FBGEMM module.")
    hooks = [
        module.register_forward_pre_hook(_hook(uncompiled(name), read, period), with_kwargs=True)
        for name, module, read in (readers if period else [])
    ]
    return MonitorHandle(hooks)


def _modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """`named_modules`, and the tables that torchrec's sharded modules keep out of it."""
    for name, module in model.named_modules():
        yield name, module
        for lookup in lookups(module) or ():
            for kernel in (x for x in lookup.modules() if hasattr(x, "emb_module")):
                tables = ",".join(table.name for table in kernel.config.embedding_tables)
                yield f"{name}.{tables}".lstrip("."), kernel.emb_module


def _hook(name: str, read: Callable[..., Batch], every: int) -> Callable[..., None]:
    calls = itertools.count()

    @torch.compiler.disable
    def hook(module: nn.Module, args: Any, kwargs: Any) -> None:
        if next(calls) % every == 0:
            given = inspect.signature(module.forward).bind(*args, **kwargs)  # keywords to positions
            log_stats(name, *read(module, *given.args, **given.kwargs))

    return hook


def _reader(module: nn.Module) -> Callable[..., Batch] | None:
    if isinstance(module, nn.EmbeddingBag):
        return _bags
    if isinstance(module, nn.Embedding):
        return _look_ups
    has_tables = hasattr(module, "feature_table_map") or hasattr(module, "weights_offsets")
    is_fbgemm = any(cls.__module__.startswith("fbgemm_gpu") for cls in type(module).__mro__)
    return _batched_tables if has_tables and is_fbgemm else None


def _look_ups(module: nn.Module, ids: Tensor, *_: Any, **__: Any) -> Batch:
    """The first axis is the batch, and all that lies under one entry of it is a bag."""
    if ids.is_nested:
        bags = [bag.flatten() for bag in ids.unbind()]
        return torch.cat(bags), torch.tensor([0, *map(len, bags)]).cumsum(0), [0], None
    batch = len(ids) if ids.ndim else 1
    return ids.flatten(), torch.arange(batch + 1) * (ids.numel() // max(1, batch)), [0], None


def _bags(
    module: nn.EmbeddingBag,
    ids: Tensor,
    offsets: Tensor | None = None,
    per_sample_weights: Tensor | None = None,
) -> Batch:
    if offsets is None:
        ids, offsets, _, _ = _look_ups(module, ids)
    elif module.include_last_offset:
        ids = ids[: int(offsets[-1])]
    else:
        offsets = torch.cat([offsets, offsets.new_tensor([len(ids)])])
    return ids, offsets, [0], None if per_sample_weights is None else ids  # only its length counts


def _batched_tables(module: Any, *args: Any, **kwargs: Any) -> Batch:
    given = inspect.signature(module.forward).bind(*args, **kwargs).arguments
    offsets = given["offsets"]
    if sizes := given.get("batch_size_per_feature_per_rank"):
        # Features have different batch sizes. Fill each up to the largest with empty bags.
        counts = torch.tensor([sum(ranks) for ranks in sizes])
        bags = (counts.cumsum(0) - counts)[:, None] + torch.arange(max(counts)).minimum(
            counts[:, None]
        )
        offsets = torch.cat([offsets[bags.flatten()], offsets[-1:]])
    # A dense module keeps no map, but features share a table if their weights start together.
    tables = getattr(module, "feature_table_map", None) or module.weights_offsets.tolist()
    return given["indices"], offsets, tables, given.get("per_sample_weights")
