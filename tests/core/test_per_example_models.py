"""`clipped_grad` gives the numbers of `vmap(grad)`, by the cheap route where there is one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from peers import need
from per_example import compare, normal

import funclip
from funclip._per_example import jaxpr

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
D = 32
X, IDS = normal(4, 2, D), np.array([[1, 1, 5], [0, 47, 2], [-1, 3, 99], [7, 7, 7]])


def layer(x, w):
    return jnp.tanh(x @ w)


def scanned(body, x, ws, **options):
    return lax.scan(lambda x, w: (body(x, w), None), x, ws, **options)[0]


# The shapes of the weights, and a function of them and of two tokens.
CHEAP = {
    "one token": ([(D, D), (D, D)], lambda x, a, b: b @ layer(x[0], a)),
    "reused, once transposed": ([(D, 2 * D)], lambda x, w: layer(x, w) @ w.T),
    "heads": (
        [(D, 4, 8), (4, 8, D)],
        lambda x, a, b: jnp.einsum("thk,hkd->td", jnp.sin(jnp.einsum("td,dhk->thk", x, a)), b),
    ),
    "experts": ([(D, 2, D)], lambda x, w: jnp.einsum("ed,deo->eo", x, w)),
    "interleaved": ([(4 * D * 8,)], lambda x, w: jnp.einsum("td,hdk->thk", x, w.reshape(4, D, 8))),
    "reshaped in one use": (
        [(2 * D, D)],
        lambda x, w: jnp.einsum("td,abd->tab", x, w.reshape(8, 8, D)).reshape(2, -1) @ w,
    ),
    "scaled": ([(D, D)], lambda x, w: x @ (-w * 0.5 / x[0, 0])),
    "broadcast": ([(D, D)], lambda x, w: x[:, None] @ jnp.broadcast_to(w, (2, D, D))),
    "jit and checkpoint": ([(D, D)], lambda x, w: jax.checkpoint(jax.jit(layer))(x, w)),
    "stacked": ([(3, D, D)], lambda x, w: scanned(jax.checkpoint(layer), x, w, reverse=True)),
    "recurrent": ([(D, D)], lambda x, w: scanned(lambda h, x: layer(h + x, w), x[0], x)),
    "nested scans": (
        [(2, 2, D, D), (D, 2 * D)],
        lambda x, w, v: scanned(lambda x, w: layer(scanned(layer, x, w), v)[:D], x[0], w),
    ),
    "unused": ([(D, D), (D, D)], lambda x, a, b: x @ a @ lax.stop_gradient(b)),
    "sliced table": (
        [(D, D), (D, D)],
        lambda x, a, b: x * a[3:7:2] * lax.dynamic_slice(b, (jnp.argmax(x[0]), 0), (2, D)),
    ),
}


def loss_of(function):
    return lambda weights, x: jnp.sum(jnp.sin(function(x, *weights)).astype(jnp.float32))


@pytest.mark.parametrize("name", CHEAP)
def test_the_cheap_route(name):
    shapes, function = CHEAP[name]
    assert compare(loss_of(function), [normal(*shape) for shape in shapes], X) == {}


@pytest.mark.parametrize(
    "function",
    [
        lambda ids, table: layer(table[ids], table.T),
        lambda ids, table: layer(jnp.take(table, ids, axis=0, fill_value=0), table.T),
        lambda ids, table: jnp.take(table.reshape(D, 48), ids, axis=1, mode="clip"),
        lambda ids, table: jax.vmap(lambda i: table[i])(ids) * table[ids[0]] * table[ids[1:, None]],
    ],
    ids=["tied", "filled", "by column", "thrice"],
)
def test_embeddings_with_repeated_and_stray_indices(function):
    assert compare(loss_of(function), [normal(48, D)], IDS) == {}


@pytest.mark.parametrize("merged", [False, True])
def test_lora_never_makes_the_gradient_of_the_whole_matrix(merged):
    base, weights, x = normal(512, 512), [normal(512, 8), normal(8, 512)], normal(16, 1, 512) / 9

    def function(x, a, b):
        return x @ (base + 0.5 * a @ b) if merged else x @ base + x @ a @ b

    assert compare(loss_of(function), weights, x) == {}
    program = jax.jit(funclip.clipped_grad(loss_of(function), 1.0)).lower(weights, x).compile()
    assert program.memory_analysis().temp_size_in_bytes < 3 * base.nbytes


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, w: x @ jnp.tanh(w), "comes out of"),
        (lambda x, w: x @ w + (w**2).sum(), "comes out of `mul`"),
        (lambda x, w: jnp.tile(x, (16, 1)) @ w, "cheaper than its factors"),
        (lambda x, w: (x @ w).sum() * (x[:, :16] @ w.reshape(16, -1)), "different rows"),
        (lambda x, w: lax.cond(x[0, 0] > 0, layer, jnp.dot, x, w), "comes out of `cond`"),
        (lambda x, w: lax.scan(lambda c, x: (c * 0.5, x @ c), w, x)[1], "comes out of `mul`"),
    ],
)
def test_the_rest_is_dense_for_that_leaf_alone(function, reason):
    loss = loss_of(lambda x, w, other: function(layer(x, other), w))
    dense = compare(loss, [normal(D, D), normal(D, D)], X)
    assert list(dense) == ["0"]
    assert reason in dense["0"]


def test_complex_and_float64_weights(x64):
    weights = [normal(D, D) * (1 + 1j), normal(D, D).astype(float)]
    loss = lambda w, x: jnp.abs(layer(x, w[1]) @ w[0]).sum()  # noqa: E731
    assert list(compare(loss, [weights[0].astype(complex), weights[1]], X, 1e-12)) == ["0"]


TOLERANCES = [(jnp.float32, 1e-5), (jnp.bfloat16, 2e-2)]


@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
def test_a_scanned_linen_transformer_with_tied_embeddings(dtype, tolerance):
    nn = need("flax.linen")

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            x += nn.SelfAttention(4, use_bias=False, dtype=dtype)(nn.LayerNorm(dtype=dtype)(x))
            return x + nn.Dense(D, dtype=dtype)(nn.gelu(x)), None

    class Model(nn.Module):
        @nn.compact
        def __call__(self, ids):
            embed, stack = nn.Embed(100, D, dtype=dtype), {"params": 0}
            blocks = nn.scan(
                nn.remat(Block), variable_axes=stack, split_rngs={"params": True}, length=2
            )
            return embed.attend(blocks()(embed(ids), None)[0])

    params = jax.jit(Model().init)(jax.random.key(0), IDS[0])
    dense = compare(
        lambda p, ids: jax.nn.logsumexp(Model().apply(p, ids).astype(float)), params, IDS, tolerance
    )
    assert {name.split("/")[-1] for name in dense} == {"bias", "scale"}


@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
def test_nnx_with_a_convolution_and_lora(dtype, tolerance):
    nnx = need("flax.nnx")
    options = {"rngs": nnx.Rngs(0), "param_dtype": dtype}
    lora = nnx.LoRALinear(D, D, lora_rank=16, lora_param_dtype=dtype, **options)
    model = nnx.Sequential(nnx.Conv(D, D, 3, **options), jnp.tanh, lora)
    dense = compare(lambda model, x: jnp.sin(model(x)).sum(), model, X.astype(dtype), tolerance)
    assert set(dense) == {"layers/0/kernel", "layers/0/bias", "layers/2/bias"}


@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
def test_equinox_with_attention_and_a_recurrence(dtype, tolerance):
    eqx, options = need("equinox"), {"key": jax.random.key(0), "dtype": dtype}
    layers = eqx.nn.Embedding(100, D, **options), eqx.nn.MultiheadAttention(4, D, **options)
    model = (
        *layers,
        eqx.nn.GRUCell(D, D, use_bias=False, **options),
        eqx.nn.MLP(D, D, D, 1, **options),
    )

    def loss(model, ids):
        x = jax.vmap(model[0])(ids)
        last = scanned(lambda h, x: model[2](x, h), x[0], model[1](x, x, x))
        return jnp.square(model[3](last)).sum()

    params, rest = eqx.partition(model, eqx.is_inexact_array)
    dense = compare(lambda p, ids: loss(eqx.combine(p, rest), ids), params, abs(IDS), tolerance)
    assert {name.split("/")[-1] for name in dense} == {"bias"}
    grads, _ = jax.eval_shape(lambda: funclip.clipped_grad(loss, 1.0)(model, abs(IDS)))
    assert jax.tree.structure(grads) == jax.tree.structure(params)


@pytest.mark.parametrize(
    "change",
    [
        lambda w: lax.reshape(w, (D, D), (1, 0)),
        lambda w: w.astype(jnp.float8_e4m3fn).astype(w.dtype),
        lambda w: 1e-7 * w.astype(jnp.float16).astype(w.dtype),
        lambda w: lax.reduce_precision(w, 4, 3),
    ],
)
def test_what_the_factors_can_t_follow_is_dense(change):
    compare(lambda w, x: layer(x, change(w)).sum(), normal(D, D), X)


def test_a_backward_pass_may_permute_by_a_broadcast():
    def backward(_, grad):
        return (lax.broadcast_in_dim(grad, (D, 1, D), (2, 0)).reshape(D, D),)

    transposed = jax.custom_vjp(lambda w: w.T)
    transposed.defvjp(lambda w: (w.T, None), backward)
    assert compare(lambda w, x: layer(x, transposed(w)).sum(), normal(D, D), X)


def test_a_setting_that_no_rule_knows_is_not_understood():
    (equation,) = jax.make_jaxpr(lax.neg)(X).eqns
    assert jaxpr._is_understood(equation)
    assert not jaxpr._is_understood(equation.replace(params={"saturate": True}))
