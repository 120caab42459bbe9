"""A limit from a constant, a schedule or a rule, and the factor that meets it."""

from collections.abc import Callable, Mapping
from functools import lru_cache, partial, wraps
from typing import Any, Generic, NamedTuple, ParamSpec, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from funclip._base.checks import check_number
from funclip._base.order import Values
from funclip._base.states import ScheduleState
from funclip._base.trees import PyTree

Limit: TypeAlias = ArrayLike | Callable[[Array], ArrayLike] | optax.GradientTransformation
Settings = ParamSpec("Settings")


class Factor(NamedTuple, Generic[Values]):
    """A multiplier in two parts, because a tiny one would flush to zero on its own."""

    value: Values
    shift: Values  # nearly always 1, or the inverse of a loss scale

    @property
    def is_one(self) -> Values:
        return (self.value == 1) & (self.shift == 1)


Rule: TypeAlias = optax.GradientTransformationExtraArgs


class TrustedRule(Rule):
    """A rule that can't give a negative or NaN limit, so nobody need wait to see if it did."""

    constant: Any = None  # the limit, if it never moves


class MutableRule(TrustedRule):
    """A limit given as an array that can be changed in place. A compiled step wouldn't see that."""

    check_unchanged: Callable[[], None]


class ReportedRule(TrustedRule):
    """As `skip_above`, it has its limit kept. The states of older rules have no room for that."""


def shared(make: Callable[Settings, Rule]) -> Callable[Settings, Rule]:
    """Equal plain settings give the very same rule, so that the bridge compiles it only once."""
    cached = lru_cache(maxsize=128, typed=True)(make)

    @wraps(make)
    def made(*args: Settings.args, **kwargs: Settings.kwargs) -> Rule:
        is_plain = all(isinstance(x, int | float | TrustedRule) for x in (*args, *kwargs.values()))
        return cached(*args, **kwargs) if is_plain else make(*args, **kwargs)  # type: ignore[arg-type]

    return made


def as_rule(name: str, limit: Limit, max_ndim: int = 0, signed: bool = False) -> Rule:
    """Any kind of limit as a rule. A `signed` one bounds a loss, which may be negative."""
    if isinstance(limit, optax.GradientTransformation):
        return optax.with_extra_args_support(limit)
    if callable(limit):
        scheduled = rule(
            lambda _: ScheduleState(jnp.zeros((), jnp.int32)),
            lambda _, s: (_scheduled(name, limit, *s), ScheduleState(optax.safe_increment(*s))),
        )
        return Rule(*scheduled)  # the caller's function is not to be trusted
    is_mutable = isinstance(limit, np.ndarray) or hasattr(limit, "detach")  # or torch's tensor
    fixed: Any = np.array(limit.tolist()) if is_mutable else limit  # type: ignore[union-attr]
    wanted, least = ("a number", -np.inf) if signed else ("zero or more", 0)
    check_number(name, fixed, f"{wanted} (or a schedule or rule)", lambda x: x >= least, max_ndim)
    constant = _constant(fixed)
    if is_mutable:
        constant = MutableRule(*constant)
        constant.constant = fixed
        constant.check_unchanged = partial(_check_unchanged, name, limit, fixed.tolist())
    return constant


@shared
def _constant(limit: ArrayLike) -> Rule:
    made = rule(lambda _: (), lambda _, state: (limit, state))
    made.constant = limit
    return made


def constant_of(limit_rule: Rule | None) -> Any:
    return limit_rule.constant if isinstance(limit_rule, TrustedRule) else None


def _check_unchanged(name: str, limit: Any, then: object) -> None:
    if (now := limit.tolist()) != then:
        raise ValueError(
            f"{name} was {then} when it was given, and has been changed to {now}. It is compiled "
            "into the step, so for a limit that moves, give a schedule."
        )


def _scheduled(name: str, schedule: Callable[[Array], ArrayLike], step: Array) -> ArrayLike:
    try:
        return schedule(step)
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerIntegerConversionError) as error:
        raise TypeError(
            f"The schedule for {name} is compiled, so Python can't look at the step. Write "
            "`jnp.where(step < 10, 1.0, 2.0)` in place of `1.0 if step < 10 else 2.0`, or use one "
            "of optax's schedules."
        ) from error


def rule(
    init: Callable[[Array], PyTree], step: Callable[[Array, PyTree], tuple[ArrayLike, PyTree]]
) -> TrustedRule:
    """A rule of ours, from `init(zero norm) -> state`, `step(norm, state) -> (limit, state)`."""

    def update(updates: Array, state: PyTree, params: PyTree = None, **_: object) -> PyTree:
        return step(updates, state)

    return TrustedRule(init, update)


def next_limit(
    limit_rule: Rule, norm: Array, state: PyTree, extra: Mapping[str, Any], signed: bool = False
) -> tuple[Array, PyTree]:
    """Run a rule. A non-finite norm leaves no trace in its state."""
    limit, new_state = limit_rule.update(norm, state, None, **extra)
    limit = jnp.asarray(limit, norm.dtype)
    if limit.shape not in ((), norm.shape):
        wanted = f"a scalar or one for each of {norm.size} leaves" if norm.ndim else "a scalar"
        raise ValueError(f"The limit must be {wanted}, but has shape {limit.shape}.")
    # It is too late to raise, so a negative limit shows as NaN and flips no gradient.
    limit = jnp.broadcast_to(limit if signed else jnp.where(limit < 0, jnp.nan, limit), norm.shape)
    return limit, select(jnp.isfinite(norm).all(), new_state, state)


@partial(jax.jit, inline=True)  # one launch for an eager caller, and no change for the others
def clip_factor(norm: Array, limit: Array) -> Factor:
    """min(1, limit / norm), where 0 / 0 is 1 and an infinite limit never clips."""
    return clip_factor_in(jnp, norm, limit)


def clip_factor_in(xp: Any, norm: Any, limit: Any) -> Factor:
    """In `jax.numpy`; or in NumPy or torch, which need no compiling."""
    idle = (norm <= limit) | (limit == np.inf)
    norm, limit = xp.where(idle, 1, norm), xp.where(idle, 1, limit)
    shift = xp.ones_like(norm)
    # float32's shift serves float64 too on a TPU, where that has only float32's range.
    for exponents in sorted({np.finfo(f"f{size}").maxexp for size in (4, norm.dtype.itemsize)}):
        tiny = 2.0 ** -(exponents // 2)
        shift = xp.where(limit < norm * tiny, tiny, shift)
    # Without the barrier XLA would rewrite (a / b) / c as a / (b * c).
    shifted = jax.lax.optimization_barrier(limit / shift) if xp is jnp else limit / shift
    return Factor(xp.where(idle, 1, shifted / norm), shift)


def select(condition: Array, new: PyTree, old: PyTree) -> PyTree:
    def pick(a: ArrayLike, b: ArrayLike) -> ArrayLike:
        return a if a is b else jnp.where(condition, a, jnp.asarray(b, jnp.result_type(a)))

    return jax.tree.map(pick, new, old)
