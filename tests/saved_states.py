"""One optimizer of each kind of state, and the steps that its saved copies took."""

import jax
import jax.numpy as jnp
import optax
from catalog import CLIPPERS, make
from jax.sharding import PartitionSpec

import funclip

EITHER = {name: make(name, track_leaves=True) for name in CLIPPERS} | {
    "schedule": funclip.clip_by_global_norm(optax.linear_schedule(2.0, 1.0, 10)),
    "zclip-warm": funclip.zclip(warmup_steps=2, max_norm=None),
    "adagc-warm": funclip.adagc(warmup_steps=2),
    "chain": optax.chain(funclip.clip_by_value(1.0)),
}
IN_JAX = EITHER | {
    "sharded": funclip.clip_by_global_norm(1.0, shard_specs=PartitionSpec()),
    "guard": funclip.guard(
        funclip.autoclip(window=4),
        optax.sgd(0.1),
        skip_above=funclip.spike_limit(4),
        loss_scale=funclip.LossScale(2.0),
        accumulate=2,
    ),
}
BEFORE, AFTER = [1.0, 3.0, 2.0], 2.5


def fresh(name):
    return IN_JAX[name].init({"w": jnp.ones(2)})


def jax_step(name, state, size):
    return jax.jit(IN_JAX[name].update)({"w": jnp.array([size, 1])}, state, {"w": jnp.ones(2)})


def warmed(name):
    state = fresh(name)
    for size in BEFORE:
        _, state = jax_step(name, state, size)
    return state
