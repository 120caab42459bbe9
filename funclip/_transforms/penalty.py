"""The gradient penalty: (norm of a gradient - target) ** power."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from funclip._base.checks import check_non_negative, check_number
from funclip._base.trees import Leaves, PyTree, norm_dtype, widen
from funclip._steps.combine import global_norm, local_norm
from funclip._transforms.loss_scale import current_scale

AnyArray = TypeVar("AnyArray", bound=Any)


def gradient_penalty(
    fn: Callable[[PyTree], Array],
    x: PyTree,
    *,
    target: float = 0.0,
    power: float = 1,
    per_example: bool = False,
    opt_state: PyTree = None,
    shard_specs: PyTree = None,
) -> Array:
    """`(norm - target) ** power`, for the 2-norm of the gradient of `fn(x).sum()` by `x`.

    WGAN-GP is `target=1, power=2, per_example=True`; R1 is the same with `target=0`.

    Args:
        fn: a loss of the parameters, or a critic of a batch.
        x: the parameters, or the batch: any tree.
        target: the norm that costs nothing.
        power: at least 1, and a whole number unless `target` is 0.
        per_example: take a norm for each index of the first axis, and average the penalties.
        opt_state: the state of a `guard` with loss scaling. The inner gradient is then taken at its
            scale. The penalty is in true units: add it to the loss, and scale the sum.
        shard_specs: as for `global_norm`. Per example, each device averages its own examples.

    Notes:
        - An overflow in the inner gradient makes the penalty and the outer gradient non-finite, so
          the step is skipped. The derivative at a zero gradient is finite.

    Examples:
        >>> print(funclip.gradient_penalty(lambda x: x @ x / 2, jnp.array([3.0, 4.0]), target=1))
        4.0
    """
    check_penalty(target, power)
    scale = jnp.float32(1) if opt_state is None else current_scale(opt_state)

    def scaled(x: PyTree) -> Array:
        output = fn(x)
        dtype = norm_dtype([output])
        return jnp.sum(output.astype(dtype)) * scale.astype(dtype)

    grads = Leaves.of_gradients(jax.grad(scaled, allow_int=True)(x))
    wide = [widen(g, norm_dtype(grads.values)) for g in grads.values]
    true = [g / scale.astype(g.dtype) for g in wide]
    if not per_example:
        return penalize(global_norm(grads.rebuild(true), shard_specs=shard_specs), target, power)
    if shard_specs is not None:
        raise ValueError("shard_specs is for a gradient that is split; per_example takes none.")
    check_batch([g.shape for g in true])
    return penalize(jax.vmap(local_norm)(true), target, power)


def penalize(norms: AnyArray, target: float, power: float) -> AnyArray:
    """For JAX arrays and torch tensors alike."""
    return ((norms - target) ** (int(power) if power % 1 == 0 else power)).mean()


def check_penalty(target: float, power: float) -> None:
    check_non_negative("target", target)
    check_number("power", power, "finite and at least 1", lambda x: 1 <= x < jnp.inf)
    if power % 1 and target != 0:
        raise ValueError(f"power must be whole, since norm - target can be negative; got {power}.")


def check_batch(shapes: list[tuple[int, ...]]) -> None:
    sizes = {shape[:1] for shape in shapes}
    if len(sizes) != 1 or sizes & {(), (0,)}:
        raise ValueError(
            f"per_example needs inputs with the same non-empty first axis, got shapes {shapes}."
        )
