"""The means of a guard's micro-batches: of their gradients, and of their losses."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from funclip._base.states import AnyGuardState, DetailedGuardState, loss_state_of
from funclip._base.trees import Leaves, PyTree
from funclip._steps.scaling import LossScale


def add_share(grad_mean: PyTree, grads: Leaves, count: int) -> Leaves:
    """The mean so far, with one of `count` micro-batches added."""
    mean = Leaves.of(grad_mean)
    made, given = _names_and_shapes(mean), _names_and_shapes(grads)
    if made != given:
        name, shape = next(x for x in (*given, *made) if x not in made or x not in given)
        raise ValueError(
            "accumulate adds up gradients like the params that init had, but only one of the two "
            f"has a floating-point leaf {name!r} of shape {shape}. Call init on a tree like the "
            "gradients. For lookahead, put the guard inside it."
        )
    pairs = zip(mean.values, map(jnp.asarray, grads.values), strict=True)
    return mean._replace(values=[old + x.astype(old.dtype) / count for old, x in pairs])


def loss_so_far(state: AnyGuardState, scaling: LossScale | None) -> Array | None:
    """The earlier micro-batches' share of the mean loss, or None if the state has no room for it.

    Only `skip_loss_above` gives it a field. flax and orbax restore into a state of the same form
    alone, so a further one would shut out stored runs. But a guard that doesn't scale the loss has
    no use for `finite_streak`, which then holds the bits of this float.
    """
    if (losses := loss_state_of(state)) is not None:
        return losses.loss_mean
    return None if scaling else lax.bitcast_convert_type(state.finite_streak, jnp.float32)


def with_loss_so_far(state: AnyGuardState, loss: Array) -> AnyGuardState:
    if isinstance(state, DetailedGuardState) and state.loss_state is not None:
        return state._replace(loss_state=state.loss_state._replace(loss_mean=loss))
    return state._replace(finite_streak=lax.bitcast_convert_type(loss, jnp.int32))


def check_unread(step: Callable[[Array], PyTree], loss: Array) -> None:
    """Without room for the mean loss, nothing in the `step` may use the loss."""
    program = jax.make_jaxpr(step)(loss).jaxpr
    operands = [var for equation in program.eqns for var in equation.invars]
    if any(var is program.invars[0] for var in operands):
        raise ValueError(
            "The optimizer or a rule reads `value`, and would see only the last micro-batch's. "
            "With both accumulate and loss_scale, pass skip_loss_above=jnp.inf, which keeps their "
            "mean in the state."
        )


def _names_and_shapes(leaves: Leaves) -> list[tuple[str, tuple[int, ...]]]:
    return list(zip(leaves.names, map(jnp.shape, leaves.values), strict=True))
