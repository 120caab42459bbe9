"""The programs for GPUs and TPUs differ from the CPU's. Here their arithmetic runs on a CPU."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from catalog import EVERY, make
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from oracles import assert_close, true_norm

import funclip
from funclip._base.equations import bind, read

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the real programs run")
RNG = np.random.default_rng(0)
TREE = [RNG.standard_normal(shape, np.float32) for shape in [(3, 50), (3, 50), (3, 7), (0,)]]


@pytest.fixture(params=["cuda", "tpu"], scope="module")
def platform(request):
    return request.param


def on_mesh(tree):
    """Off a mesh, a process with one CPU traces only the CPU's way."""
    mesh = jax.make_mesh((1,), ("x",), (AxisType.Auto,))
    return jax.device_put(tree, NamedSharding(mesh, PartitionSpec()))


def as_on(platform, function, *arguments):
    anywhere = [jax.export.DisabledSafetyCheck.platform()]
    export = jax.export.export(jax.jit(function), platforms=[platform], disabled_checks=anywhere)
    return export(*on_mesh(arguments))


@pytest.mark.parametrize("order", [2, 1, 0.5, 6, 40, np.inf])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_norms_agree_with_float64_at_every_size(platform, order, dtype):
    exported = as_on(platform, partial(funclip.global_norm, norm_type=order), cast(TREE, dtype))
    assert ("xf64>" in exported.mlir_module()) == (platform == "cuda" and order <= 6)
    norm = jax.jit(exported.call)

    @given(exponent=st.integers(-30, 32))
    def check(exponent):
        tree = cast([x * 10.0**exponent for x in TREE], dtype)
        assert_close(norm(on_mesh(tree)), true_norm(tree, order), rtol=2e-6)

    check()
    for bad in (np.nan, np.inf):
        assert_close(norm(on_mesh(cast([np.full((3, 50), bad), *TREE[1:]], dtype))), bad)


def cast(tree, dtype):
    return [x.astype(dtype) for x in tree]


@pytest.mark.parametrize("name", EVERY)
def test_a_guarded_clipper_does_what_it_does_on_a_cpu(platform, name):
    options = {} if name == "groups" else {"layer_axes": 0}
    optimizer = funclip.guard(make(name, track_leaves=True, **options), optax.sgd(1.0))

    def step(grads):
        updates, state = optimizer.update(grads, optimizer.init(grads), TREE[:3])
        return updates, funclip.metrics(state), state.clip_state.leaf_grad_norms

    there, here = jax.jit(as_on(platform, step, TREE[:3]).call), jax.jit(step)
    for size in (1e-3, 1e30, np.nan):
        grads = [x * np.float32(size) for x in TREE[:3]]
        assert_close(there(on_mesh(grads)), here(grads), rtol=3e-6)


def test_batches_and_derivatives(platform):
    each = jax.vmap(jax.value_and_grad(funclip.global_norm))
    norms, slopes = as_on(platform, each, TREE[:3]).call(on_mesh(TREE[:3]))
    expected = np.linalg.norm(np.hstack(TREE[:3]).astype(float), axis=1)
    assert_close([norms, slopes], [expected, [x / expected[:, None] for x in TREE[:3]]])


def in_tpu_float64(jaxpr, constants, arguments):
    """Evaluate a jaxpr by its TPU branches, with float32's exponents for every float64."""

    def narrow(x):
        return jax.lax.reduce_precision(x, 8, 52) if jnp.result_type(x) == jnp.float64 else x

    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))
    for equation in jaxpr.eqns:
        inputs, params = [narrow(read(values, x)) for x in equation.invars], equation.params
        inner = params["branches"][inputs.pop(0)] if "branches" in params else params.get("jaxpr")
        if equation.primitive.name == "platform_index":
            ways = params["platforms"]
            made = [jnp.int32(ways.index(("tpu",) if ("tpu",) in ways else None))]
        else:
            made = (
                in_tpu_float64(inner.jaxpr, inner.consts, inputs)
                if inner
                else bind(equation, inputs)
            )
        values.update(zip(equation.outvars, map(narrow, made), strict=True))
    return [read(values, x) for x in jaxpr.outvars]


@pytest.mark.parametrize(("size", "limit"), [(1e30, 1e-20), (1e-30, 1e-31), (1.0, 1.0)])
def test_float64_on_a_tpu_has_only_the_range_of_float32(x64, size, limit):
    clipper = funclip.clip_by_global_norm(limit, float64=True)

    def clip(grads):
        updates, state = clipper.update(grads, clipper.init(grads))
        return updates, state.grad_norm

    grads = on_mesh(np.float32([3 * size, 4 * size]))
    traced = jax.make_jaxpr(clip)(grads)
    found = in_tpu_float64(traced.jaxpr, traced.consts, [grads])
    assert_close(found, [0.6 * limit, 0.8 * limit, 5 * size])
