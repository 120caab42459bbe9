"""Which rows of its data set a Hugging Face Trainer's batch has.

Each row's index travels with it, from the data set through the collator. So no sampler, worker,
rank or resume needs to be understood. A DataLoader forbids a new data set, so that is forced.
"""

from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.utils.data import Dataset, IterableDataset

from funclip.bridge._compat.trainer_kinds import SFT, TRAINER, defined_by, is_a
from funclip.bridge._compat.trainers import is_older

INDICES = "funclip_indices"  # the key in a batch
# What a trainer's rows pass through before they are numbered, and whose code for that we know.
_HANDLING_DATA = "__init__", "_prepare_dataset", "get_train_dataloader", "_get_dataloader"
_KNOWN_TRAINERS = {
    TRAINER,
    SFT,
    "transformers.Seq2SeqTrainer",
    "trl.BaseTrainer",
    "trl._BaseTrainer",
    "funclip.PerExampleClipping",
    "builtins.object",
}
_KNOWN_COLLATORS = "transformers.data.data_collator", "trl.trainer.sft_trainer"  # their modules


class RowsKept:
    """Whether a model gets a batch's own tensors. A trainer that makes others may move rows."""

    def __init__(self, inputs: Mapping[str, Any]) -> None:
        self._own = _stacked(inputs.values())
        self._calls: list[bool] = []

    def see_call(self, _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.is_grad_enabled():
            given = _stacked([*args, *kwargs.values()])
            self._calls.append(bool(given) and all(map(self._is_own, given)))

    def are_kept(self) -> bool:
        return bool(self._calls) and all(self._calls)

    def _is_own(self, given: torch.Tensor) -> bool:
        if any(given is own for own in self._own):  # as usual, so that nothing waits for a device
            return True
        return any(_are_equal(given, own) for own in self._own)


def send_indices_along(loader: Any, trainer: Any) -> None:
    loader = getattr(loader, "base_dataloader", loader)  # Accelerate's
    is_of_single_rows = getattr(loader, "batch_sampler", None) is not None
    if not is_of_single_rows or isinstance(loader.dataset, IterableDataset | _Numbered):
        return
    if (indices := _rows_as_given(trainer, len(loader.dataset))) is not None:
        vars(loader)["dataset"] = _Numbered(loader.dataset, indices)
        is_known = getattr(trainer.data_collator, "__module__", None) in _KNOWN_COLLATORS
        loader.collate_fn = _Collator(loader.collate_fn, is_known)


def _rows_as_given(trainer: Any, count: int) -> Sequence[int] | None:
    """Where each row that the trainer has was in the data set that it was given.

    TRL's SFTTrainer packs, or else truncates, drops the rows that this leaves without labels, and
    shuffles. Truncating makes a new table, and the other two only index it.
    """
    if not all(_KNOWN_TRAINERS.issuperset(defined_by(trainer, x)) for x in _HANDLING_DATA):
        return None
    if not is_a(trainer, SFT):
        return range(count)
    settings = trainer.args
    if (settings.dataset_kwargs or {}).get("skip_prepare_dataset") or trainer._is_vision_dataset:
        return range(count)
    is_shuffled = getattr(settings, "shuffle_dataset", False)
    if settings.packing or (settings.max_length is None and is_shuffled):
        return None
    table = None if settings.max_length is None else trainer.train_dataset._indices
    if table is None:
        return range(count)
    # Some versions truncate in the collator, so that the table may still be the user's own.
    return None if is_older("trl", (1, 12)) else table.column(0).to_numpy()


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
    def __init__(self, collate: Callable[[list[Any]], Any], keeps_order: bool) -> None:
        self._collate = collate
        self._keeps_order = keeps_order

    def __call__(self, numbered: list[tuple[int, Any]]) -> Any:
        rows = [row for _, row in numbered]
        # Ahead of the collator, which may sort the list or change a row.
        fields = None if self._keeps_order else list(map(_numeric_fields, rows))
        batch = self._collate(rows)
        if isinstance(batch, MutableMapping) and (fields is None or _shows_order(fields, batch)):
            batch[INDICES] = torch.tensor([index for index, _ in numbered])
        return batch


def _numeric_fields(row: Any) -> dict[str, torch.Tensor]:
    fields = {}
    for key, value in row.items() if isinstance(row, Mapping) else ():
        with suppress(TypeError, ValueError, RuntimeError):  # a text, an image, a ragged list
            fields[key] = torch.as_tensor(value).detach().flatten().clone()
    return fields


def _shows_order(rows: list[dict[str, torch.Tensor]], batch: Mapping[str, Any]) -> bool:
    """Whether the fields that lie in the batch row for row are enough to tell the rows apart."""
    keys = [key for key in batch if _lies_in_order([row.get(key) for row in rows], batch[key])]
    contents = {tuple(row[key].view(torch.uint8).numpy().tobytes() for key in keys) for row in rows}
    return len(contents) == len(rows)


def _lies_in_order(values: list[Any], stacked: Any) -> bool:
    """Each in its own row, with any padding after it or before it."""
    if not isinstance(stacked, torch.Tensor) or stacked.shape[:1] != (len(values),):
        return False
    for value, padded in zip(values, stacked.cpu(), strict=True):
        if value is None or len(value) > padded.numel():
            return False
        flat = padded.flatten()
        ends = flat[: len(value)], flat[len(flat) - len(value) :]
        if not any(_are_equal(end, value) for end in ends):
            return False
    return True


def _stacked(values: Iterable[Any]) -> list[torch.Tensor]:
    return [x for x in values if isinstance(x, torch.Tensor) and x.ndim]


def _are_equal(copy: torch.Tensor, original: torch.Tensor) -> bool:
    return copy.shape == original.shape and copy.allclose(original.to(copy), 0, 0, equal_nan=True)
