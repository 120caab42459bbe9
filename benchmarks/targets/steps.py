"""The steps that are compiled: ours, optax's equivalents, and no clipping."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeAlias

import jax
import optax

import funclip
from targets.hlo import Program
from targets.model import LAYER_AXES, Sizes, loss, mesh_of

Optimizer: TypeAlias = optax.GradientTransformation
ADAMW, SGD = optax.adamw(1e-3), optax.sgd(1e-3, 0.9)


def _chained(clipper: Optimizer) -> Optimizer:
    return optax.chain(clipper, ADAMW)


_LABELS = {"blocks": "blocks", "tokens": "tables", "head": "tables", "final": "blocks"}
_groups = {"blocks": funclip.adagc(), "tables": funclip.clip_by_global_norm(1.0)}
_partition = optax.partition(dict.fromkeys(_groups, optax.clip_by_global_norm(1.0)), _LABELS)
GLOBAL = _chained(optax.clip_by_global_norm(1.0))
_BY_LEAF = _chained(optax.clip_by_block_rms(1.0))

# Ours and the nearest in optax, which has no adaptive limits and can't tell layers apart.
OPTIMIZERS: dict[str, tuple[Optimizer, Optimizer]] = {
    "clip_by_global_norm": (_chained(funclip.clip_by_global_norm(1.0)), GLOBAL),
    "clip_by_leaf_norm": (_chained(funclip.clip_by_leaf_norm(1.0)), _BY_LEAF),
    "clip_by_value": (_chained(funclip.clip_by_value(1.0)), _chained(optax.clip(1.0))),
    "adaptive_grad_clip": (
        _chained(funclip.adaptive_grad_clip(0.01, axis=-1)),
        _chained(optax.adaptive_grad_clip(0.01, axis=-1)),
    ),
    "autoclip": (_chained(funclip.autoclip()), GLOBAL),
    "zclip": (_chained(funclip.zclip()), GLOBAL),
    "adagc": (_chained(funclip.adagc()), _BY_LEAF),
    "stacked layers": (_chained(funclip.adagc(layer_axes=LAYER_AXES, track_leaves=True)), _BY_LEAF),
    "clip_by_group": (_chained(funclip.clip_by_group(_groups, _LABELS)), _chained(_partition)),
    "guard": (
        funclip.guard(funclip.clip_by_global_norm(1.0), ADAMW, skip_above=funclip.spike_limit()),
        optax.apply_if_finite(GLOBAL, 100),
    ),
    "stabilize": (funclip.stabilize(ADAMW), optax.apply_if_finite(GLOBAL, 100)),
    "stabilize, SGD": (
        funclip.stabilize(SGD),
        optax.apply_if_finite(optax.chain(optax.clip_by_global_norm(1.0), SGD), 100),
    ),
}


def plain_grad(params: Any, batch: Any) -> Any:
    return jax.grad(lambda params: jax.vmap(loss, (None, 0))(params, batch).mean())(params)


def clipped_grad(params: Any, batch: Any) -> Any:
    return funclip.clipped_grad(loss, 1.0)(params, batch)[0]


def optax_clipped_grad(params: Any, batch: Any) -> Any:
    each = jax.vmap(jax.grad(loss), (None, 0))(params, batch)
    return jax.tree.map(lambda x: x / len(batch), optax.per_example_global_norm_clip(each, 1.0)[0])


@cache
def compile_step(
    optimizer: Optimizer,
    target: str,
    dtype: str,
    sizes: Sizes,
    grad: Callable[[Any, Any], Any] | None = None,
) -> Program:
    """With `grad`, a whole training step. Without, the gradients are an argument."""
    mesh = mesh_of(target)
    params = sizes.sharded(sizes.params(dtype), mesh)
    state = sizes.sharded(jax.eval_shape(optimizer.init, sizes.params(dtype)), mesh)
    kept = jax.tree.map(lambda x: x.sharding, (params, state))

    @partial(jax.jit, donate_argnums=(0, 1), out_shardings=kept)
    def step(params: Any, state: Any, grads: Any, batch: Any) -> Any:
        updates, state = optimizer.update(grad(params, batch) if grad else grads, state, params)
        return optax.apply_updates(params, updates), state

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return Program.of(step.lower(params, state, params, sizes.batch(mesh)).compile())
