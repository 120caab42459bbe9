"""What per-example clipping decides alike in JAX and in torch."""

from typing import Any

import numpy as np

from funclip._base.checks import check_number

AUTO_MULTIPLE = 4.0  # docs/per-example.md has the study behind it
_MOST_CANCELLED = 32  # a squared norm this many times below its products' sizes is doubtful


def check_options(max_norm: Any, reduction: object) -> None:
    if not (isinstance(max_norm, str) and max_norm == "auto"):
        check_number("max_norm", max_norm, 'a number, zero or more, or "auto"', lambda x: x >= 0)
    if reduction not in ("mean", "sum"):
        raise ValueError(f'reduction must be "mean" or "sum", got {reduction!r}.')


def auto_limit(norms: Any, xp: Any, multiple: Any = AUTO_MULTIPLE) -> Any:
    """From the lower median, so that one bad example of two is clipped.

    Zeros don't count. Where most examples have no gradient, the others would lose theirs.
    """
    counts = xp.isfinite(norms) & (norms > 0)
    ranked = xp.sort(xp.append(xp.where(counts, norms, xp.inf), xp.inf))
    return multiple * ranked[xp.maximum(counts.sum() - 1, 0) // 2]


def factors_pay_off(stored: int, tokens: int, size: int, stack: int = 1) -> bool:
    """Whether factors beat a dense gradient. Their norm's work grows with the tokens squared.

    At this threshold, that work is a sixth of the layer's forward and backward passes.
    """
    return tokens > 0 and 2 * stored + stack * tokens**2 <= size


def is_sound(squares: Any, gross: Any, dtype: np.dtype) -> Any:
    """Whether to trust a squared norm, whose products' magnitudes add up to `gross`."""
    is_in_range = (squares >= tiniest_square(dtype)) & (squares < np.inf) & (gross < np.inf)
    return is_in_range & (gross <= _MOST_CANCELLED * squares)


def tiniest_square(dtype: np.dtype) -> float:
    """Below this, what underflowed in a sum of squares may matter."""
    return 2.0 ** -(np.finfo(dtype).maxexp * 5 // 8)
