import io
import math

import jax
import jax.numpy as jnp
import optax
import pytest
import torch
from catalog import CLIPPERS, adaptive, make
from oracles import assert_close, true_norm, wide
from tensors import batch, grads_of, holding, mlp

import funclip
from funclip import bridge


def backward(model, step):
    model.zero_grad()
    weight = next(model.parameters())
    (model(batch(step).to(weight)).square().sum() * (1 + step % 3)).backward()


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("name", CLIPPERS)
def test_every_clipper_gives_the_numbers_of_the_core(device, name):
    model, tx = mlp().to(device), make(name)
    clipper = bridge.Clipper(model, tx)

    def mirror(tensors):  # JAX keeps the output axis last
        return [jnp.asarray(wide(t).T, jnp.float32) for t in tensors]

    params = mirror(model.parameters())
    state, update = tx.init(params), jax.jit(tx.update)
    for step in range(4):
        backward(model, step)
        expected, state = update(mirror(grads_of(model.parameters())), state, params)
        assert_close(clipper(), state.grad_norm)
        assert_close(mirror(grads_of(model.parameters())), expected)
        for key, value in funclip.metrics(state).items():
            assert_close(clipper.metrics()[key], value)


def test_leaf_clipping_with_missing_sparse_and_mixed_gradients(device):
    grads = [
        torch.tensor([3.0, 4.0]),
        None,
        torch.tensor([0.0, 8.0]).to_sparse(),
        torch.ones(1) / 2,
    ]
    grads[3] = grads[3].half()
    params = holding(*(g if g is None else g.to(device) for g in grads))
    assert_close(bridge.Clipper(params, funclip.clip_by_leaf_norm(1.0))(), 89.25**0.5)
    assert params[1].grad is None
    assert_close(grads_of(params), [0.6, 0.8, 0, 1, 0.5])


@pytest.mark.parametrize(("dtype", "float64"), [(torch.float64, False), (torch.float32, True)])
@pytest.mark.usefixtures("cpu_route")
def test_float64_is_not_narrowed(dtype, float64):
    params = holding(torch.randn(40_000, dtype=dtype), torch.randn(5, dtype=dtype))
    expected = true_norm(grads_of(params))
    clipper = bridge.Clipper(params, funclip.clip_by_global_norm(1.0, float64=float64))
    assert_close([clipper(), clipper.metrics()["grad_norm"]], [expected] * 2, rtol=1e-12)


def test_any_transformation_runs_on_named_gradients(device):
    model, twin = mlp().to(device), mlp().to(device)
    decay = optax.add_decayed_weights(0.1, mask=lambda tree: {n: "weight" in n for n in tree})
    clipper = bridge.Clipper(model, optax.chain(optax.clip_by_global_norm(1.0), decay))
    backward(model, 0)
    backward(twin, 0)
    grads = grads_of(model.parameters())
    assert_close(clipper(), torch.nn.utils.clip_grad_norm_(twin.parameters(), 1.0))
    expected = [p.grad + 0.1 * p * (p.ndim > 1) for p in twin.parameters()]
    assert_close(grads, expected, rtol=1e-5, atol=1e-7)


def test_the_general_path_reports_a_clipper_inside_it():
    clipper = bridge.Clipper(holding([3, 4]), optax.chain(funclip.clip_by_global_norm(1.0)))
    clipper()
    assert_close(clipper.metrics()["clip_scale"], 0.2)


@pytest.mark.usefixtures("cpu_route")
def test_the_general_path_keeps_signs_dtypes_and_missing_gradients(compiles):
    grads = [torch.tensor([1.0, 2]).double()._neg_view(), torch.tensor([1j]).conj()]
    params = holding(*grads, torch.ones(2).bfloat16())
    clipper = bridge.Clipper(params, optax.scale(1 / 4))
    clipper()
    assert_close(grads_of(params), [-0.25, -0.5, -0.25j, 0.25, 0.25])
    params[2].grad = None
    compiles.clear()
    clipper()
    assert (params[2].grad, compiles) == (None, [])


@pytest.mark.usefixtures("cpu_route")
def test_a_state_never_aliases_torchs_memory():
    delay = optax.GradientTransformation(lambda p: p, lambda g, state, params: (state, g))
    params = holding(torch.full((64,), 2.0))
    clipper = bridge.Clipper(params, delay)
    params[0].data.zero_()
    for expected in (1, 2):
        clipper()
        assert (params[0].grad == expected).all()
        params[0].grad.zero_()


@pytest.mark.parametrize(
    "tx",
    [
        adaptive(),
        funclip.clip_by_leaf_norm(optax.ema(0.5), track_leaves=True),
        optax.chain(optax.add_noise(0.1, 0.5, key=0), optax.adam(1.0)),
    ],
    ids=["global", "leaf", "general"],
)
def test_a_checkpoint_resumes_exactly(device, tx):
    models = mlp().to(device), mlp().to(device)
    first, second = (bridge.Clipper(model, tx) for model in models)
    for step in range(3):
        backward(models[0], step)
        first()
    second.load_state_dict(through_a_file(first.state_dict()))
    for model, clipper in zip(models, (first, second), strict=True):
        backward(model, 3)
        clipper()
    assert_close(*(grads_of(model.parameters()) for model in models), rtol=0)
    assert_close(first.state_dict(), second.state_dict(), rtol=0)


def test_a_state_that_does_not_fit_is_refused():
    def saved(tx, count=2):
        return bridge.Clipper(holding(*[[1]] * count), tx).state_dict()

    tx = funclip.clip_by_leaf_norm(optax.ema(0.5))
    clipper = bridge.Clipper(holding([3], [4]), tx)
    clipper()
    before = clipper.state_dict()
    for state, message in [
        (saved(funclip.clip_by_leaf_norm(1.0)), "lacks.*rule_state"),
        (saved(tx, count=3), r"\(3,\), where this clipper has torch.float32 \(2,\)"),
        ({**saved(tx), "format": 2}, "format 2"),
        ({**saved(tx), "format": 3}, "format 3"),
        (mlp().state_dict(), "not the state_dict"),
    ]:
        with pytest.raises(ValueError, match=message):
            clipper.load_state_dict(state)
    assert_close(clipper.state_dict(), before, rtol=0)


@pytest.mark.parametrize(
    ("tx", "options", "other", "error", "message"),
    [
        (1.0, {}, [1], TypeError, "optax transformation"),
        (funclip.clip_by_global_norm(lambda _: -1), {}, [1], ValueError, "negative or NaN limit"),
        (funclip.clip_by_value(lambda _: math.nan), {}, [1], ValueError, "negative or NaN limit"),
        (adaptive(), {"error_if_nonfinite": True}, [math.inf], RuntimeError, "non-finite"),
        (optax.scale(2), {}, torch.ones(2).to_sparse(), ValueError, "sparse"),
    ],
)
def test_bad_input_leaves_the_gradients_untouched(tx, options, other, error, message):
    params = holding([3, 4], other)
    with pytest.raises(error, match=message):
        bridge.Clipper(params, tx, **options)()
    assert params[0].grad.tolist() == [3, 4]


@pytest.mark.usefixtures("cpu_route")
def test_results_are_the_callers_to_change():
    clipper = bridge.Clipper(holding([3, 4]), adaptive())
    clipper().zero_()
    clipper.metrics()["grad_norm"].zero_()
    clipper.state_dict()["state"]["grad_norm"].zero_()
    assert clipper.metrics()["grad_norm"] == 5


@pytest.mark.parametrize(
    "tx",
    [funclip.autoclip(window=4), funclip.zclip(warmup_steps=3), funclip.adagc(warmup_steps=3)],
    ids=["autoclip", "zclip", "adagc"],
)
@pytest.mark.usefixtures("cpu_route")
def test_adaptive_limits_follow_the_core_through_a_checkpoint(tx):
    params = holding([0, 0], [0])
    clipper, state, update = bridge.Clipper(params, tx), tx.init([0.0, 0.0]), jax.jit(tx.update)
    for step in range(30):
        for p in params:
            p.grad.normal_(0, 5 if step % 7 == 6 else 0.2)
        expected, state = update([p.grad.numpy().copy() for p in params], state)
        clipper()
        assert_close(grads_of(params), expected, rtol=1e-5)
        if step == 10:
            saved, clipper = through_a_file(clipper.state_dict()), bridge.Clipper(params, tx)
            clipper.load_state_dict(saved)


@pytest.mark.parametrize("wrap", [lambda tx: tx, optax.chain], ids=["fast", "general"])
@pytest.mark.parametrize("shape", [(4, 3), (4, 3, 2), (4, 3, 2, 2)])
def test_unitwise_clipping_takes_the_first_axis_as_the_output(device, wrap, shape):
    params = holding(torch.randn(shape, device=device), None)
    rows = wide(params[0].grad).reshape(4, -1)
    limit = 0.8 * rows.shape[1] ** 0.5  # the weights are ones
    bridge.Clipper(params, wrap(funclip.adaptive_grad_clip(0.8)))()
    expected = [row * min(1, limit / true_norm(row)) for row in rows]
    assert_close(list(params[0].grad.view(4, -1)), expected)


def test_it_follows_a_module_whose_parameters_are_replaced():
    model = mlp().to("meta")
    clipper = bridge.Clipper(model, funclip.adagc())
    model.load_state_dict(mlp().state_dict(), assign=True)
    backward(model, 0)
    expected = true_norm(grads_of(model.parameters()))
    assert_close([clipper(), true_norm(grads_of(model.parameters()))], [expected, 1])
    model.append(torch.nn.Linear(3, 1))
    with pytest.raises(ValueError, match="none can be added"):
        clipper()


def test_a_model_converted_afterwards_resumes_and_a_wider_state_is_not_narrowed():
    models = mlp(), mlp(), mlp()
    first, second, narrow = (bridge.Clipper(model, funclip.zclip()) for model in models)
    backward(models[0].double(), 0)
    models[1].double()
    first()
    second.load_state_dict(first.state_dict())
    assert_close(second.metrics(), first.metrics(), rtol=0)
    with pytest.raises(ValueError, match="float64"):
        narrow.load_state_dict(first.state_dict())


@pytest.mark.parametrize("wrap", [lambda tx: tx, optax.chain], ids=["fast", "general"])
@pytest.mark.parametrize(
    ("tx", "field", "value"),
    [
        (funclip.autoclip(window=4), "cursor", -1),
        (funclip.autoclip(window=4), "cursor", 8),
        (funclip.autoclip(window=4), "recent_norms", math.nan),
        (funclip.zclip(), "norm_mean", math.inf),
        (funclip.adagc(), "reference_norms", -1),
        (funclip.adagc(), "step_count", -1),
        (adaptive(), "ema", math.nan),
    ],
)
def test_a_damaged_state_is_refused(wrap, tx, field, value):
    clipper = bridge.Clipper(holding([math.nan]), wrap(tx))
    clipper()
    clipper.load_state_dict(saved := clipper.state_dict())  # a report of NaN is no damage
    next(x for name, x in saved["state"].items() if name.endswith(field)).fill_(value)
    with pytest.raises(ValueError, match=f"damaged.*{field}"):
        clipper.load_state_dict(saved)


@pytest.mark.parametrize("wrap", [lambda tx: tx, optax.chain], ids=["fast", "general"])
def test_counters_saturate(wrap):
    clipper = bridge.Clipper(holding([3, 4]), wrap(make("global")))
    saved = clipper.state_dict()
    counters = [name for name, x in saved["state"].items() if x.dtype == torch.int32]
    clipper.load_state_dict(
        {**saved, "state": saved["state"] | dict.fromkeys(counters, torch.tensor(2**31 - 1).int())}
    )
    clipper()
    assert {int(clipper.state_dict()["state"][name]) for name in counters} == {2**31 - 1}


@pytest.mark.parametrize("name", CLIPPERS)
def test_a_module_without_parameters_has_norm_zero(cpu_route, name):
    assert bridge.Clipper(torch.nn.Tanh(), make(name, track_leaves=True))() == 0


def test_equal_settings_compile_once_but_a_user_s_schedule_is_read_anew(compiles):
    limit = 2.0
    scheduled = funclip.clip_by_global_norm(lambda _: limit)
    for limit in (2.0, 3.0):
        params = holding([30, 40])
        bridge.Clipper(params, scheduled)()
        assert_close(true_norm(grads_of(params)), limit)
    for _ in range(2):
        compiles.clear()
        bridge.Clipper(holding([3, 4]), funclip.zclip(decay=0.123))()
        inner = torch.optim.SGD(holding([3, 4]))
        bridge.stabilize(inner, 0.123, skip_above=funclip.spike_limit(9)).step()
    assert not compiles
