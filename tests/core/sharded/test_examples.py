"""Per-example clipping of a batch that is split over devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from oracles import assert_close
from per_example import assert_same_gradient, normal

import funclip

PARAMS = {"table": normal(64, 32), "layers": normal(2, 32, 32), "gain": normal(32)}
IDS, KEY = np.arange(48).reshape(16, 3), jax.random.key(0)
MASK = np.arange(16) != 5


def loss(params, ids, key):
    x = jax.nn.one_hot(ids, 64) @ params["table"] + jax.random.normal(key, (3, 32))
    x, _ = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x * params["gain"], params["layers"])
    return jax.nn.logsumexp(x @ params["table"].T)


def looked_up(params, ids, key):
    return loss(params, ids, key) + jnp.sin(params["table"][ids]).sum() / 9


@pytest.mark.parametrize(
    ("mode", "size", "limit"),
    [
        *((mode, size, 1.0) for mode in ("auto", "explicit") for size in (None, 8)),
        *(("manual", 3, limit) for limit in (1.0, "auto")),
        ("explicit", None, "auto"),
    ],
)
def test_a_sharded_batch_gives_the_numbers_of_one_device(mode, size, limit):
    # Under explicit axes, JAX wants a sharding for each gather.
    grad_fn = funclip.clipped_grad(
        loss if mode == "explicit" else looked_up, limit, microbatch_size=size
    )

    def step(params, ids, mask):
        return grad_fn(params, ids, key=KEY, mask=mask)

    expected = step(PARAMS, IDS, MASK)
    kind = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    with jax.set_mesh(jax.make_mesh((4,), ("x",), (kind,))):
        if mode == "manual":
            out = P(), expected[1]._make([P("x"), P("x"), None, P(), P(), P()])
            step = jax.shard_map(step, in_specs=(P(), P("x"), P("x")), out_specs=out)
        inputs = jax.device_put((PARAMS, IDS, MASK), (P(), P("x"), P("x")))
        program = jax.jit(step).lower(*inputs).compile()
        grads, report = program(*inputs)
    assert_same_gradient(grads, expected[0])
    assert_close(report, expected[1], 1e-4)
    assert limit == "auto" or "all-gather" not in program.as_text()  # that gathers the norms


def test_sharded_weights_work_under_jit_and_are_refused_under_shard_map():
    grad_fn = funclip.clipped_grad(looked_up, 1.0)
    expected = grad_fn(PARAMS, IDS, key=KEY)[0]
    with jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"), (AxisType.Auto,) * 2)):
        params, ids = jax.device_put((PARAMS, IDS), (P("y"), P("x")))
        assert_same_gradient(grad_fn(params, ids, key=KEY)[0], expected)
        with pytest.raises(ValueError, match="params vary"):
            jax.shard_map(grad_fn, in_specs=(P("y"), P("x")), out_specs=P())(params, ids)
