import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.test_util import check_grads
from oracles import ORDERS, assert_close, true_norm

import funclip

pytestmark = pytest.mark.usefixtures("strict")


@pytest.mark.parametrize(
    ("tree", "order", "expected"),
    [
        pytest.param(np.full(100, 1e20, np.float32), 2, 1e21, id="squares overflow"),
        pytest.param(np.full(4, 200, np.float16), 2, 400, id="squares overflow in half"),
        pytest.param(np.full(4, 1e-25, np.float32), 2, 2e-25, id="squares underflow"),
        pytest.param(np.full(4, 1.5e38, np.float32), 2, 3e38, id="norm near the largest"),
        pytest.param(np.full(40_000, 1e36, np.float32), 3, 1e36 * 40_000 ** (1 / 3), id="cubes"),
        pytest.param(
            [np.array(16, jnp.bfloat16)] + [np.ones(1, jnp.bfloat16)] * 256,
            2,
            math.sqrt(512),
            id="sum kept in bfloat16",
        ),
        pytest.param(np.array([50.0, 50.0]), 40, 50 * 2 ** (1 / 40), id="large order"),
        pytest.param(np.array([3.0, -7.0]), "inf", 7, id="order as text"),
        pytest.param([np.zeros(0), np.array([-2.0])], math.inf, 2, id="empty tensor"),
        pytest.param([np.zeros(0), np.array([-2.0])], -1, 2, id="empty, negative order"),
        pytest.param([np.array([1.0, 0.0, 5.0]), np.ones(2)], 0, 4, id="order 0 counts values"),
        pytest.param({}, 2, 0, id="empty tree"),
        pytest.param([np.zeros(1), np.ones(1)], 2, 1, id="a leaf of one zero"),
        pytest.param(np.full(40_000, 1e19, np.float32), 2, 2e21, id="only the sum overflows"),
        pytest.param([None, np.zeros(3, jax.dtypes.float0), 2.0], 2, 2, id="None and float0"),
    ],
)
def test_known_values(tree, order, expected):
    norm = funclip.global_norm(tree, order)
    assert norm.dtype == jnp.float32
    assert_close(norm, expected)


def test_a_long_sum_does_not_drift():
    x = np.random.default_rng(0).standard_normal(10**8, np.float32)
    expected = math.sqrt(sum(np.square(part, dtype=np.float64).sum() for part in np.split(x, 100)))
    assert_close(funclip.global_norm(x), expected)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_one_bad_value_in_a_million_shows(order, bad):
    x = np.ones(10**6, np.float32)
    x[123_456] = -bad
    np.testing.assert_equal(float(funclip.global_norm([np.zeros(2), x], order)), bad)


DTYPES = [jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64, jnp.complex64, jnp.complex128]


def random_array(rng, shape, dtype, reach):
    """`reach`, from -1 to 1, runs through the dtype's exponents."""
    size = 2.0 ** (reach * (int(jnp.finfo(dtype).maxexp) - 12))
    x = rng.uniform(0.1, 1, shape) * rng.choice([-size, size], shape)
    return (x * np.exp(1j * x / size) if jnp.issubdtype(dtype, np.complexfloating) else x).astype(
        dtype
    )


@pytest.mark.parametrize("dtypes", [[d] * 3 for d in DTYPES] + [DTYPES[:3], DTYPES[2:5]], ids=str)
@given(seed=st.integers(0, 999), reaches=st.lists(st.floats(-1, 1), min_size=3, max_size=3))
def test_any_magnitude_agrees_with_float64(dtypes, seed, reaches):
    rng = np.random.default_rng(seed)
    shapes = [(), (7, 5), (300_001,)]  # stacked, and in chunks with a remainder
    tree = [random_array(rng, *spec) for spec in zip(shapes, dtypes, reaches, strict=True)]
    with jax.enable_x64(any(jnp.finfo(d).bits == 64 for d in dtypes)):
        assert_close(funclip.global_norm(tree), true_norm(tree))


@pytest.mark.parametrize("order", ORDERS[1:])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_every_order_agrees_with_float64(order, dtype):
    for seed, reach in enumerate([-0.8, -0.3, 0, 0.3, 0.7]):
        rng = np.random.default_rng(seed)
        tree = [random_array(rng, shape, dtype, reach) for shape in [(0,), (7, 5), (300_001,)]]
        assert_close(funclip.global_norm(tree, order), true_norm(tree, order))


@pytest.mark.parametrize("order", [2, 0, -1, np.inf])
def test_small_leaves_keep_their_own_norms_across_packs(order):
    rng = np.random.default_rng(0)
    tree = [rng.standard_normal(n, np.float32) for n in [9000] * 5 + [8999, 3, 256, 7]]
    tree[0][5] = np.nan
    clipper = funclip.clip_by_global_norm(1.0, norm_type=order, track_leaves=True)
    state = clipper.update(tree, clipper.init(tree))[1]
    expected = [np.nan] + [true_norm(leaf, order) for leaf in tree[1:]]
    np.testing.assert_allclose(state.leaf_grad_norms, expected, rtol=1e-6)


def test_float64_accumulation(x64):
    x = np.random.default_rng(0).standard_normal(10**5, np.float32)
    assert funclip.global_norm(x).dtype == jnp.float32
    assert_close(funclip.global_norm(x, float64=True), true_norm(x), rtol=1e-13)


def test_float64_accumulation_is_never_narrowed():
    with pytest.raises(ValueError, match="jax_enable_x64"):
        funclip.global_norm(jnp.ones(2), float64=True)


@pytest.mark.parametrize("order", ["fro", None, math.nan, True, [1, 2]])
def test_unknown_order(order):
    with pytest.raises(ValueError, match="norm_type"):
        funclip.global_norm(jnp.ones(2), order)


def test_integer_leaves_are_not_passed_over():
    with pytest.raises(TypeError, match="'a/0' is int32"):
        funclip.global_norm({"a": [jnp.arange(3)]})


@pytest.mark.parametrize("order", [2, 1, 3, 1.5, -1, math.inf, -math.inf])
def test_derivatives_match_finite_differences(order, x64):
    tree = [jnp.array([0.5, -2.0]), jnp.array([[1.5 + 0.5j], [0.7j]])]
    with jax.numpy_dtype_promotion("standard"):
        check_grads(jax.jit(lambda t: funclip.global_norm(t, order)), (tree,), order=2)


@pytest.mark.parametrize("order", [2, 1, 3, 0.5, 0, -1, math.inf])
def test_derivatives_are_finite_at_zero(order):
    def norm(x):
        return funclip.global_norm(x, order)

    assert not jax.jit(jax.grad(norm))(jnp.zeros(3)).any()
    assert jnp.isfinite(jax.jit(jax.hessian(norm))(jnp.zeros(3))).all()


def test_second_derivative_at_a_leaf_of_zeros():
    hessian = jax.hessian(lambda x: funclip.global_norm([x, jnp.array([3.0, 4.0])]))(jnp.zeros(2))
    assert_close(hessian, np.eye(2) / 5)


def test_derivative_where_squares_overflow():
    assert_close(jax.grad(funclip.global_norm)(jnp.array([1.5e38, 2e38])), [0.6, 0.8])


def test_tied_maxima_share_the_derivative():
    slopes = jax.grad(lambda t: funclip.global_norm(t, "inf"))([jnp.array([2.0, 1.0]), -2.0])
    assert_close(slopes, [0.5, 0, -0.5])


@pytest.mark.parametrize("value", [0.0, 1e-30, 1e30, np.inf, np.nan])
@pytest.mark.parametrize("options", [{}, {"layer_axes": 0}, {"norm_type": 3}], ids=str)
def test_gradients_that_are_constants_of_the_program(value, options):
    clipper = funclip.clip_by_global_norm(1e-20, **options)

    def clip():
        grads = [jnp.full(shape, value) for shape in [(2, 50_000), (2, 3)]]
        return clipper.update(grads, clipper.init(grads))

    (updates, state), count = jax.jit(clip)(), 100_006 ** (1 / options.get("norm_type", 2))
    assert_close(state.grad_norm, value * count, 2e-6)
    if np.isfinite(value):
        assert_close(updates[0][0, 0], min(value, 1e-20 / count), 2e-6)


def test_an_unused_weight_leaves_the_norm_finite():
    params = {"used": jnp.array([3.0, 4.0]), "unused": jnp.ones(100_000)}
    grad = jax.grad(lambda params: (params["used"] ** 2).sum())
    assert jax.jit(lambda params: funclip.global_norm(grad(params)))(params) == 10


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_one_nan_in_a_large_leaf_reaches_the_norm(dtype):
    """The CPU's fused sums drop a NaN that meets a maximum on its way."""
    assert np.isnan(funclip.global_norm(jnp.ones((512, 512), dtype).at[77, 13].set(np.nan)))
