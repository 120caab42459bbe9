"""What per-example clipping decides alike in JAX and in torch."""

from typing import Any

import numpy as np

from funclip._base.checks import check_number
from funclip._steps.limits import Factor, clip_factor_in

AUTO_MULTIPLE, AUTO_FLOOR = 4.0, 3.0  # docs/per-example.md has the study behind them
_MOST_CANCELLED = 32  # a squared norm this many times below its products' sizes is doubtful


def check_options(max_norm: Any, reduction: object) -> None:
    if not (isinstance(max_norm, str) and max_norm == "auto"):
        check_number("max_norm", max_norm, 'a number, zero or more, or "auto"', lambda x: x >= 0)
    if reduction not in ("mean", "sum"):
        raise ValueError(f'reduction must be "mean" or "sum", got {reduction!r}.')


def check_can_choose_limit(examples: int) -> None:
    if examples == 1:
        raise ValueError(
            'max_norm="auto" compares the examples of a batch, so it would never clip just one. '
            "Pass a number, or a batch of several."
        )


def auto_limit(norms: Any, xp: Any, multiple: Any = AUTO_MULTIPLE, floor: Any = AUTO_FLOOR) -> Any:
    """From the lower median, so that one bad example of two is clipped.

    Where most examples have little or no gradient, the others would lose theirs. So zeros don't
    count, and there is a floor.
    """
    counts = xp.isfinite(norms) & (norms > 0)
    ranked = xp.sort(xp.append(xp.where(counts, norms, xp.inf), xp.inf))
    return xp.maximum(multiple * ranked[xp.maximum(counts.sum() - 1, 0) // 2], floor)


def example_factors(
    norms: Any, limit: Any, mask: Any, losses: Any, is_scaled: Any, needs_one: bool, xp: Any
) -> tuple[Any, Factor]:
    """Which examples add to the sum, and each one's factor: NaN, if the step must be skipped.

    Args:
        norms: without the loss scale.
        needs_one: whether a batch with no finite example must be skipped, as a mean must.
    """
    is_kept = mask & xp.isfinite(norms)
    # Under loss scaling a sound example may overflow. The scaler must see that, to back off.
    has_overflowed = is_scaled & (mask & ~is_kept & xp.isfinite(losses)).any()
    is_void = has_overflowed | (needs_one & mask.any() & ~is_kept.any())
    value, shift = clip_factor_in(xp, xp.where(is_kept, norms, 0), limit)
    return is_kept, Factor(xp.where(is_void, xp.nan, value), shift)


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
