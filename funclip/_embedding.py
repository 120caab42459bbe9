"""Statistics of a batch of embedding look-ups: the figures of FBGEMM's debug print."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from funclip._observe.switches import interval, log

# The most hits on one row that FBGEMM's backward gives to a warp, and to one thread block.
_WARP, _BLOCK = 32, 1024


class EmbeddingInputStats(NamedTuple):
    """Each pair is a number of rows and their mean number of hits, or (0, -1.0) as in FBGEMM."""

    weighted: bool
    num_features: int
    batch_size: int
    avg_pooling_factor: float
    num_indices: int
    num_unique_indices: int
    warp_per_row: tuple[int, float]
    cta_per_row_single: tuple[int, float]
    cta_per_row_multi: tuple[int, float]

    def __str__(self) -> str:
        """FBGEMM's log line, word for word, so that searches of logs keep working."""
        warp, single, multi = self[-3:]
        return (
            f"TBE_DEBUG: weighted {self.weighted} num features {self.num_features} "
            f"batch size {self.batch_size} avg pooling factor {self.avg_pooling_factor:.2f} "
            f"total num indices {self.num_indices} num unique indices {self.num_unique_indices} "
            f"num warp_per_row {warp[0]} (avg segment length {warp[1]:.2f}) "
            f"num cta_per_row single thread block (avg segment length) {single[0]} "
            f"({single[1]:.2f}) num cta_per_row multiple thread blocks (avg segment length) "
            f"{multi[0]} ({multi[1]:.2f})"
        )


def embedding_input_stats(
    indices: Any, offsets: Any, *, feature_table_map: Sequence[int], per_sample_weights: Any = None
) -> EmbeddingInputStats:
    """How a batch hits the rows of its embedding tables. It is computed on the host.

    Args:
        indices: a vector of row numbers or hashed ids: NumPy, JAX or torch.
        offsets: where each bag starts, feature by feature, and then the number of indices:
            features x batch + 1 entries.
        feature_table_map: the table of each feature. Features that share one share its rows.
        per_sample_weights: one for each index, or None.

    Returns:
        A named tuple. `warp_per_row` covers the rows hit at most 32 times, `cta_per_row_single`
        those hit 33 to 1024 times, and `cta_per_row_multi` the rest. `str` gives FBGEMM's line.

    Notes:
        - A mean over no rows is -1. The input is never changed, and memory follows the batch. Keep
          64-bit ids in NumPy or torch: with x64 off, JAX cuts them to 32 bits.

    Examples:
        >>> stats = funclip.embedding_input_stats([7, 7, 7], [0, 2, 3], feature_table_map=[0, 1])
        >>> stats.num_unique_indices, stats.warp_per_row
        (2, (2, 1.5))
    """
    tables = _tables(feature_table_map)
    indices, offsets = _whole_numbers("indices", indices), _whole_numbers("offsets", offsets)
    batch = _batch_size(offsets, len(tables), len(indices))
    if per_sample_weights is not None and tuple(np.shape(per_sample_weights)) != indices.shape:
        raise ValueError(
            f"per_sample_weights must have one entry for each of {len(indices)} indices, but has "
            f"shape {tuple(np.shape(per_sample_weights))}."
        )
    bounds = offsets[np.arange(len(tables) + 1) * batch].tolist()
    by_table: dict[int, list[np.ndarray]] = {}
    for table, (start, stop) in zip(tables.tolist(), itertools.pairwise(bounds), strict=True):
        by_table.setdefault(table, []).append(indices[start:stop])
    hits = np.concatenate([_hits(np.concatenate(parts)) for parts in by_table.values()])

    def rows(least: int, most: float) -> tuple[int, float]:
        chosen = hits[(least <= hits) & (hits <= most)]
        return len(chosen), float(chosen.mean()) if len(chosen) else -1.0

    return EmbeddingInputStats(
        weighted=per_sample_weights is not None,
        num_features=len(tables),
        batch_size=batch,
        avg_pooling_factor=len(indices) / max(1, batch * len(tables)),
        num_indices=len(indices),
        num_unique_indices=len(hits),
        warp_per_row=rows(1, _WARP),
        cta_per_row_single=rows(_WARP + 1, _BLOCK),
        cta_per_row_multi=rows(_BLOCK + 1, np.inf),
    )


class EmbeddingMonitor:
    """Call it with each batch, inside or outside `jit`, to log `embedding_input_stats`.

    It logs on the first call and every 100th after, if `FUNCLIP_DEBUG_PRINT_INPUT_STATS` or
    `FBGEMM_DEBUG_PRINT_INPUT_STATS` is on when it is made. When off, a call does nothing.

    Args:
        feature_table_map: as for `embedding_input_stats`.
        name: leads each line.
        every: log this often, whatever the variables say. 0 is off.

    Notes:
        - It logs a malformed batch, and doesn't raise. When on inside `jit`, it copies the indices
          to the host on every call.
    """

    def __init__(
        self, feature_table_map: Sequence[int], *, name: str = "", every: int | None = None
    ) -> None:
        self._tables, self._name = _tables(feature_table_map).tolist(), name
        self._every, self._calls = monitor_interval(every), itertools.count()

    def __call__(self, indices: Any, offsets: Any, per_sample_weights: Any = None) -> None:
        if not self._every:
            return
        batch = indices, offsets, per_sample_weights
        if not any(isinstance(x, jax.core.Tracer) for x in batch):
            self._observe(*batch)
            return
        # Constants stay on the host, where JAX can't narrow 64-bit ids.
        traced = {i: x for i, x in enumerate(batch) if isinstance(x, jax.core.Tracer)}
        constant = [None if i in traced else x for i, x in enumerate(batch)]
        jax.debug.callback(
            lambda values: self._observe(*(values.get(i, x) for i, x in enumerate(constant))),
            traced,
        )

    def _observe(self, indices: Any, offsets: Any, weights: Any) -> None:
        if next(self._calls) % self._every == 0:
            log_stats(self._name, indices, offsets, self._tables, weights)


def monitor_interval(every: int | None) -> int:
    switches = ["FUNCLIP_DEBUG_PRINT_INPUT_STATS", "FBGEMM_DEBUG_PRINT_INPUT_STATS"]
    return interval("every", every, switches, default=100)


def log_stats(name: str, indices: Any, offsets: Any, tables: Sequence[int], weights: Any) -> None:
    try:
        line = str(
            embedding_input_stats(
                indices, offsets, feature_table_map=tables, per_sample_weights=weights
            )
        )
    except ValueError as error:  # the batch that a user hunts for must not end the run
        line = f"TBE_DEBUG: malformed batch: {error}"
    log(f"[TBE={name!r}] {line}" if name else line)


def _hits(rows: np.ndarray) -> np.ndarray:
    """How often each distinct value comes. Sorts `rows`, which must be a copy."""
    rows.sort()
    starts = np.flatnonzero(rows[1:] != rows[:-1]) + 1
    return np.diff(starts, prepend=0, append=len(rows)) if len(rows) else starts


def _tables(feature_table_map: Sequence[int]) -> np.ndarray:
    tables = _whole_numbers("feature_table_map", feature_table_map)
    if not len(tables):
        raise ValueError("feature_table_map must name a table for at least one feature.")
    return tables


def _whole_numbers(name: str, values: Any) -> np.ndarray:
    if isinstance(values, jax.core.Tracer):
        raise ValueError(f"{name} is traced. Inside jit, use funclip.EmbeddingMonitor.")
    if hasattr(values, "detach"):
        if values.is_floating_point():  # NumPy lacks some of torch's float types
            values = values.float()
        values = values.detach().cpu().numpy()
    array = np.asarray(values)
    if array.ndim != 1:
        raise ValueError(f"{name} must be a vector, but has shape {array.shape}.")
    if array.size and array.dtype.kind not in "iu":
        raise ValueError(f"{name} must be integers, not {array.dtype}.")
    if array.size and (least := array.min()) < 0:
        raise ValueError(f"{name} must not be negative, but holds {least}.")
    return array


def _batch_size(offsets: np.ndarray, features: int, count: int) -> int:
    batch, rest = divmod(len(offsets) - 1, features)
    if rest or batch < 0:
        raise ValueError(
            f"offsets must have {features} features x batch + 1 entries, but has {len(offsets)}."
        )
    if offsets[0] != 0 or offsets[-1] != count:
        raise ValueError(
            f"offsets must run from 0 to the number of indices, {count}, but run from "
            f"{offsets[0]} to {offsets[-1]}."
        )
    if (offsets[1:] < offsets[:-1]).any():
        raise ValueError("offsets must not decrease.")
    return batch
