import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import funclip


def test_a_sharded_state_is_healed_where_it_lies():
    mesh = jax.make_mesh((4,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))
    sharding = NamedSharding(mesh, P("x"))
    optimizer = funclip.stabilize(funclip.Healer.wrap(optax.sgd(1.0, 0.1)), 100.0)

    @jax.jit(donate_argnums=(0, 1))
    def step(weights, state, target, rate):
        loss, grads = jax.value_and_grad(lambda w: jnp.sum((w - target) ** 2))(weights)
        updates, state = optimizer.update(grads, state)
        return weights + rate * updates, state, loss

    healer, weights = funclip.Healer(step), jax.device_put(jnp.zeros(64), sharding)
    state = optimizer.init(weights)
    for number, target in enumerate(np.random.default_rng(0).normal(1, 0.3, (200, 64)), 1):
        weights, state, loss = healer(weights, state, target, 0.05 if number < 120 else 1.5)
        assert (weights.sharding, weights.sharding.memory_kind) == (sharding, "device")
        if number == 100:
            copy = healer._healing._copies[0].weights
            assert (copy.sharding.memory_kind, copy.sharding.spec) == ("pinned_host", P("x"))
            programs = step._cache_size()
    assert (healer.metrics()["rate_factor"] < 1, loss < 10) == (True, True)
    assert step._cache_size() == programs
