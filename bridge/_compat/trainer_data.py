"""Which rows of its data set a Hugging Face Trainer's batch has.

Each row's index travels with it, from the data set through the collator. So no sampler, worker,
rank or resume needs to be understood. A DataLoader forbids a new data set, so that is forced.
"""

from collections.abc import Callable, MutableMapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch.utils.data import Dataset, IterableDataset

INDICES = "funclip_indices"  # the key in a batch


def send_indices_along(loader: Any, trainer: Any) -> None:
    loader = getattr(loader, "base_dataloader", loader)  # Accelerate's
    is_of_single_rows = getattr(loader, "batch_sampler", None) is not None
    if not is_of_single_rows or isinstance(loader.dataset, IterableDataset | _Numbered):
        return
    if (indices := _rows_as_given(trainer, len(loader.dataset))) is not None:
        vars(loader)["dataset"] = _Numbered(loader.dataset, indices)
        loader.collate_fn = _Collator(loader.collate_fn)


def _rows_as_given(trainer: Any, count: int) -> Sequence[int] | None:
    """Where each row that the trainer has was in the data set that it was given.

    TRL's SFTTrainer packs, or else truncates, drops the rows that this leaves without labels, and
    shuffles. Truncating makes a new table, and the other two only index it.
    """
    settings = trainer.args
    if not hasattr(trainer.train_dataset, "__len__") or count != len(trainer.train_dataset):
        return None  # a subclass has made a loader of something else
    if getattr(trainer, "_skip_prepare_dataset", True):
        return range(count)
    if settings.packing or (settings.max_length is None and settings.shuffle_dataset):
        return None
    table = None if settings.max_length is None else trainer.train_dataset._indices
    return range(count) if table is None else table.column(0).to_numpy()


class _Numbered(Dataset[tuple[int, Any]]):
    def __init__(self, rows: Any, indices: Sequence[int]) -> None:
        self._rows, self._indices = rows, indices

    def __len__(self) -> int:
        return len(self._rows)

    def __getitems__(self, places: list[int]) -> list[tuple[int, Any]]:
        at_once = getattr(self._rows, "__getitems__", None)
        rows = at_once(places) if at_once else [self._rows[place] for place in places]
        return [(int(self._indices[place]), row) for place, row in zip(places, rows, strict=True)]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._rows, name)  # such as set_epoch


class _Collator:
    def __init__(self, collate: Callable[[list[Any]], Any]) -> None:
        self._collate = collate

    def __call__(self, numbered: list[tuple[int, Any]]) -> Any:
        rows = [row for _, row in numbered]
        lengths = [len(row["input_ids"]) for row in rows if _has(row, "input_ids")]
        batch = self._collate(rows)
        if isinstance(batch, MutableMapping) and not _is_reordered(lengths, batch):
            batch[INDICES] = torch.tensor([index for index, _ in numbered])
        return batch


def _is_reordered(lengths: list[int], batch: Any) -> bool:
    """Some collators sort their rows by length."""
    mask = batch.get("attention_mask")
    if not (isinstance(mask, torch.Tensor) and mask.ndim == 2 and len(mask) == len(lengths)):
        return False
    pairs = sorted(zip(lengths, mask.count_nonzero(1).tolist(), strict=True))
    return any(after > next_after for (_, after), (_, next_after) in pairwise(pairs))


def _has(row: Any, key: str) -> bool:
    return hasattr(row, "keys") and key in row
