"""`clipped_backward`, against a loop over the examples in float64."""

import copy
import random

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from awkward import (
    MODELS,
    TOKENS,
    VOCABULARY,
    D,
    chain,
    custom,
    experts,
    floats,
    ids,
    linear,
    next_token,
)
from looping import by_loop, compare, compare_by_loss, grads_of, quietly, trained
from oracles import true_norm, wide
from peers import need
from per_example import assert_same_gradient, clipped_mean
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import funclip
from funclip import bridge
from funclip.bridge._per_example.terms import Product

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.mark.parametrize("name", MODELS)
def test_each_model_on_changing_batches(name):
    model, losses, make = MODELS[name]()
    for count, length in [(4, 4), (4, 4), (3, 5), (18, 3), (2, 2), (D, 2), (1, 4)]:
        compare(model, losses, make(count, length), 0.02 if name == "autocast" else 2e-5)


@pytest.mark.parametrize(
    "name", ["MLP", "norms", "routed", "GRU", "LSTM", "convnet", "time-major", "LoRA at zero"]
)
@pytest.mark.parametrize("count", [2, 5])
def test_a_nan_example_adds_nothing(name, count):
    model, losses, make = MODELS[name]()
    for bad in (1, None, 0):
        x = make(count, 3)
        x[bad or 0] *= 1 if bad is None else torch.nan
        compare(model, losses, x, bad=bad)


STEPS = [
    lambda x, f: f(x),
    lambda x, f: x + f(x).relu(),
    lambda x, f: F.linear(x, f.weight.T),
    lambda x, f: f(x.transpose(0, 1).contiguous()).transpose(0, 1),
    lambda x, f: f(x.flip(0)).flip(0),
    lambda x, f: x * f.bias.sigmoid(),
    lambda x, f: x - f(x.mean(1, keepdim=True)),
    lambda x, f: (x @ f(x).mT).softmax(-1) @ x,
    lambda x, f: F.layer_norm(x, [D], f.weight[0], f.bias),
    lambda x, f: torch.cat([x[..., :8], x @ f.weight[8:].T], -1),
    lambda x, f: torch.stack([f(y) for y in x]),
    lambda x, f: f(x).sort(1).values,
    lambda x, f: F.conv1d(x.mT, f.weight[..., None]).mT,
    lambda x, f: f(x).relu_() + x,
    lambda x, f: f(x)[torch.arange(len(x)), x[..., 0].nan_to_num().argmax(1)][:, None] + x,
    lambda x, f: x.index_put((x[..., 1] > 0,), f(x[x[..., 1] > 0])),
    lambda x, f: f(x[order := x[:, 0, 2].argsort()])[order.argsort()],
]


class Shuffled(TorchDispatchMode):
    """Adds up each product in another order each time, as a GPU's kernels may."""

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        if operator in (torch.ops.aten.mm.default, torch.ops.aten.bmm.default):
            order = torch.randperm(args[0].shape[-1])
            args = args[0][..., order], args[1][..., order, :]
        return operator(*args, **kwargs or {})


@quietly
@pytest.mark.parametrize("seed", range(40))
def test_random_programs(seed):
    rng = random.Random(seed)
    program = [(rng.choice(STEPS), rng.randrange(2)) for _ in range(4)]
    torch.manual_seed(seed)

    def run(x, *layers):
        for step, i in program:
            x = step(x, layers[i])
        return x

    model, bounded, make = custom(TOKENS, run, linear(), linear())

    def losses(x):  # the first value of each example is its loss's weight
        return bounded(x[:, 1:]) * x[:, 0, 0]

    count, length = rng.randint(3, 5), rng.randint(2, 5)
    for trouble in ("none", "outliers", "zeros", "NaN"):
        x, first, second = make(count, length), *rng.sample(range(count), 2)
        x[[first, second], 0, 0] *= {"outliers": 1e4, "zeros": torch.tensor([0, 1])}.get(trouble, 1)
        x[first, 1:] *= torch.nan if trouble == "NaN" else 1
        with Shuffled():
            compare(model, losses, x, 3e-4, bad=first if trouble == "NaN" else None)


def columns(x):
    return torch.randperm(x.shape[1])


def along_rows(x):
    return torch.rand(x.shape[:2]).argsort(1)[..., None].expand_as(x)


# Each gives every token a new place, or keeps it where it is, so that documents stay apart.
MOVES = [
    lambda x: x[:, columns(x)],
    lambda x: x[torch.randperm(len(x))],
    lambda x: x.index_select(1, columns(x)),
    lambda x: x.transpose(0, 1),
    lambda x: x.permute(2, 0, 1)[..., columns(x)].permute(1, 2, 0),
    lambda x: x.mT[torch.randperm(len(x))[:, None], :, columns(x)],
    lambda x: x[torch.arange(len(x))[:, None], along_rows(x)[..., 0]],
    lambda x: x.gather(1, along_rows(x)),
    lambda x: torch.zeros_like(x).scatter(1, along_rows(x), x),
    lambda x: torch.zeros_like(x).index_add(1, columns(x), x),
    lambda x: torch.zeros_like(x).index_copy(1, columns(x), x),
    lambda x: x[torch.ones(x.shape[:2], dtype=bool)].view(x.shape[1], len(x), -1),
    lambda x: x.roll(1, 1).flip(0),
    lambda x: torch.cat([x[:, 1:], x[:, :1]], 1),
    lambda x: torch.stack(x.unbind(1)),
    lambda x: F.pad(x, (0, 0, 1, 0))[:, 1:],
]


@quietly
@pytest.mark.parametrize("seed", range(60))
def test_random_programs_on_several_documents_in_a_row(seed):
    """The examples vary along two axes."""
    rng = random.Random(seed)
    moves = [MOVES[seed % len(MOVES)], *rng.choices(MOVES, k=2)]
    rng.shuffle(moves)
    model = nn.ModuleList(nn.Linear(4, 4) for _ in moves).double()
    shape = rng.randint(2, 4), rng.randint(2, 5)
    count = rng.randint(3, 6)
    documents = torch.tensor(sorted(rng.choices(range(count), k=shape[0] * shape[1])))
    tokens = torch.randn(*shape, 4).double() * 2.0 ** documents.view(*shape, 1)

    def losses():
        torch.manual_seed(seed)
        x = torch.cat([tokens, documents.view(*shape, 1)], 2)  # each token bears its document
        for move, layer in zip(moves, model, strict=True):
            x = move(torch.cat([layer(x[..., :4]).asinh(), x[..., 4:]], 2))
        each = x[..., :4].square().sum(2).flatten()
        return each.new_zeros(count).index_add(0, x[..., 4].flatten().long(), each)

    compare_by_loss(model, losses)


@pytest.mark.parametrize(
    "pick", [lambda h, at: h[:, at], lambda h, at: h.index_select(1, at)], ids=["index", "select"]
)
def test_the_last_tokens_of_two_documents_in_a_row(pick):
    model, x = linear().double(), torch.randn(2, 6, D).double()
    x[0, :3] *= 30
    compare_by_loss(model, lambda: pick(model(x), torch.tensor([2, 5])).square().sum(2).flatten())


@pytest.mark.parametrize(
    ("name", "kind"), [("distilgpt2", "CausalLM"), ("distilbert-base-uncased", "MaskedLM")]
)
def test_pretrained_models(name, kind):
    auto = getattr(need("transformers"), f"AutoModelFor{kind}")
    try:
        model = auto.from_pretrained(f"distilbert/{name}", dtype=torch.float32)
    except OSError:
        pytest.skip("needs the Hugging Face hub")
    model, losses, _ = next_token(model)
    x, weights = 500 + 100 * ids(2, 6), trained(model)
    report = bridge.clipped_backward(losses(x), model, 1.0)
    for y, norm in zip(x, report.grad_norms, strict=True):
        grads = torch.autograd.grad(losses(y[None]), weights)
        assert norm.item() == pytest.approx(true_norm(grads), 1e-3)
        torch._foreach_sub_([p.grad for p in weights], grads, alpha=0.5 / float(norm))
    assert max(p.grad.norm() for p in weights) < 1e-3


def test_it_takes_one_pass_and_frees_the_graph():
    model, passes = linear(), []
    (y := model(torch.randn(4, D))).register_hook(lambda grad: passes.append(grad.norm()))
    bridge.clipped_backward(losses := y.tanh().sum(1), model, 1.0)
    assert len(passes) == 1
    with pytest.raises(RuntimeError, match="second time"):
        losses.sum().backward()


def test_two_outliers_in_two_outputs():
    model, x = nn.Sequential(linear(), nn.Tanh(), nn.Linear(D, 2)), torch.randn(8, D + 2)
    x[1, -1] = x[5, -2] = 1e4
    compare(model, lambda x: (model(x[:, :D]) - x[:, D:]).square().sum(1), x)


def test_rows_that_look_regular_at_first_may_move():
    order = torch.arange(4)
    model, layer = nn.ModuleList([linear()]), lambda x: model[0](x).tanh().sum(1)
    for _ in range(2):
        compare(
            model,
            lambda x: layer(x[order])[order.argsort()] if len(x) > 1 else layer(x),
            torch.randn(4, D),
        )
        order.copy_(order.roll(1))


def test_padding_that_hides_the_layout_is_not_trusted():
    model, losses, _ = custom(TOKENS, lambda x, f: f(x) * (x[..., :1] != 0), linear())
    for padded in (True, False):
        x = torch.randn(2, 4, D)
        x[0, 1:] *= not padded
        x[1, :3] *= not padded
        compare(model, losses, x)


def test_a_matrix_may_start_at_zero():
    model, losses, make = MODELS["LoRA"]()
    for size in (0, 1):
        nn.init.normal_(model[1], 0, size / 4)
        compare(model, losses, make(4, 3))


@pytest.mark.parametrize("how", [lambda y, on: y * on, lambda y, on: (y - 99 * (1 - on)).relu()])
def test_mixing_that_starts_later_is_refused_then(how):
    on = torch.zeros(())
    model, losses, make = custom(
        floats(D), lambda x, f: (y := f(x)) + how(y.roll(1, 0), on), linear()
    )
    compare(model, losses, make(4, 0))
    on += 1
    with pytest.raises(ValueError, match="examples mix"):
        bridge.clipped_backward(losses(make(4, 0)), model, 1.0)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, f, g: F.batch_norm(f(x), None, None, training=True), "eval mode"),
        (lambda x, f, g: (y := f(x)) - y.mean(0), "examples mix"),
        (lambda x, f, g: f(x).cumsum(0), "examples mix"),
        (lambda x, f, g: (y := f(x)) * y.softmax(1).mean(0).square().sum(), "examples mix"),
        (lambda x, f, g: F.scaled_dot_product_attention(*[f(x)[None, None]] * 3)[0, 0], "mix"),
        (lambda x, f, g: (y := f(x)) @ y.T, "contrastive"),
        (lambda x, f, g: checkpoint(g, f(x), use_reentrant=True), "use_reentrant=False"),
        (lambda x, f, g: torch.compile(f, backend="aot_eager")(x), "torch.compile"),
    ],
)
def test_what_can_t_be_separated_is_refused_before_any_gradient_changes(function, message):
    model, losses, make = custom(floats(D), function, linear(), linear())
    with pytest.raises(ValueError, match=message):
        bridge.clipped_backward(losses(make(4, 0)), model, 1.0)
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize("size", [1e30, 1e-30, "cancelling"])
def test_no_example_adds_more_than_the_limit(size):
    model, x = nn.Linear(D, D, bias=False), torch.randn(3, 2, D)
    signs = torch.randn(3, 2, D)
    if size == "cancelling":
        x[0, 1], signs[0, 1] = x[0, 0] + 1e-5 * x[0, 1], -signs[0, 0]
    else:
        x[0] *= size
    limit, mask = 1e-33 if size == 1e-30 else 1e-6, torch.tensor([True, False, False])
    bridge.clipped_backward((model(x) * signs).sum((1, 2)), model, limit, mask=mask)
    assert true_norm(model.weight.grad) == pytest.approx(limit, 1e-5, 0)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_it_adds_to_grad_and_agrees_with_jax(reduction):
    x = torch.randn(7, D) * torch.tensor([1, 1, 1, 0, 1, 500, torch.nan])[:, None]
    mask, model = np.arange(7) != 1, nn.Linear(D, 1, bias=False)
    model.weight.register_hook(lambda grad: grad / 2)
    for _ in range(2):
        report = bridge.clipped_backward(
            model(x)[:, 0], model, "auto", mask=mask, reduction=reduction
        )
    grad_fn = funclip.clipped_grad(jnp.dot, "auto", reduction=reduction)
    expected, theirs = grad_fn(jnp.ones(D), x.numpy(), mask=mask)
    np.testing.assert_allclose(report.grad_norms, theirs.grad_norms, 1e-5)
    np.testing.assert_allclose(model.weight.grad[0], expected, 1e-4, 1e-6)
    assert report.grad_norms[5] > 20 * report.max_norm


def test_a_scalar_is_one_example_and_may_mix_within():
    model, losses, make = chain(floats(D), linear(), nn.BatchNorm1d(D))
    x = make(4, 0)
    plain = torch.autograd.grad(losses(x).mean(), trained(model))
    report = bridge.clipped_backward(losses(x).mean(), model.parameters(), 0.1)
    assert report.grad_norms.item() == pytest.approx(true_norm(plain))
    assert_same_gradient(grads_of(model), [g * 0.1 / true_norm(plain) for g in plain])


def test_an_empty_batch_gives_zeros_and_a_bad_one_is_skipped():
    model, losses, make = MODELS["MLP"]()
    assert bridge.clipped_backward(losses(make(0, 0)), model, "auto").grad_norms.shape == (0,)
    assert not any(p.grad.any() for p in model.parameters())
    optimizer = bridge.stabilize(torch.optim.AdamW(model.parameters()))
    bridge.clipped_backward(losses(make(3, 0) * torch.nan), model, "auto")
    optimizer.step()
    assert optimizer.metrics()["skipped"] == 1


def test_a_scaler_backs_off_and_then_gets_the_clipped_gradient():
    model, losses, make = chain(TOKENS, linear(), nn.Tanh(), linear())
    x, scaler, other = make(5, 3), torch.amp.GradScaler("cpu", 2.0**20), copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    for _ in range(12):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            report = bridge.clipped_backward(losses(x), model, 1.0, scaler=scaler)
        scaler.step(optimizer)
        scaler.update()
    assert 2**8 < scaler.get_scale() < 2**20
    examples = by_loop(other, lambda y: other(y).tanh().sum(), x)
    np.testing.assert_allclose(report.grad_norms, list(map(true_norm, examples)), 5e-3)
    assert_same_gradient(grads_of(model), clipped_mean(examples, 1.0), 5e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f, y, m: f(y, m, 1.0), "one for each example"),
        (lambda f, y, m: f(y[:, 0].detach(), m, 1.0), "no graph"),
        (lambda f, y, m: f(y[:, 0], linear(), 1.0), "none of these"),
        (lambda f, y, m: f(y[:, 0], m, -1.0), "max_norm"),
        (lambda f, y, m: f(y[:, 0], m, "median"), "auto"),
        (lambda f, y, m: f(y[:1, 0], m, "auto"), "never clip just one"),
        (lambda f, y, m: f(y[:, 0], nn.DataParallel(m), 1.0), "Use DDP"),
        (lambda f, y, m: f(y[:, 0], need("opacus").GradSampleModule(m), 1.0), "Opacus"),
        (lambda f, y, m: f(y[:, 0], m, 1.0, reduction="none"), "reduction"),
        (lambda f, y, m: f(y[:, 0], m, 1.0, mask=torch.full((4,), 0.5)), "mask"),
    ],
)
def test_bad_arguments(call, message):
    model = linear()
    with pytest.raises((ValueError, TypeError), match=message):
        call(bridge.clipped_backward, model(torch.ones(4, D)), model)


def test_auto_keeps_the_signal_of_a_rare_example():
    model, x = nn.Linear(D, 1, bias=False), F.normalize(torch.randn(8, D)) * 1e-4
    x[3] *= 5e3
    assert bridge.clipped_backward(model(x)[:, 0], model, "auto").max_norm == 3
    assert_same_gradient(grads_of(model), [wide(x.mean(0, keepdim=True))])


@pytest.mark.parametrize("head", [lambda w: w * 0.1, lambda w: w / 8, lambda w: w[1:]])
def test_a_tied_head_stays_factored(monkeypatch, head):
    model, losses, make = custom(ids, lambda x, w: F.embedding(x, w) @ head(w).T, (VOCABULARY, 64))
    monkeypatch.delattr(Product, "dense")
    compare(model, losses, make(4, 2))


def test_an_experts_sum_is_over_its_own_rows_alone():
    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
            if operator is torch.ops.aten.addmm_.default:
                summed_rows.append(len(args[2]))
            return operator(*args, **kwargs or {})

    def losses(x):
        is_routed = x[..., 0] > 0
        return x.index_put((is_routed,), expert(x[is_routed])).tanh().sum((1, 2))

    expert, x, summed_rows = nn.Linear(64, 64, bias=False), -torch.rand(4, 5, 64), []
    x[0, :, 0] = x[1:, 2, 0] = 1  # five tokens of the first example, and one of each other
    with Products():
        bridge.clipped_backward(losses(x), expert, 1.0)
    assert summed_rows == [8]
    expert.zero_grad()
    compare(expert, losses, x)


def test_dense_gradients_of_long_sequences_are_not_copied():
    class Results(TorchDispatchMode):
        def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            if type(result) is torch.Tensor and result.numel() == 3 * model.weight.numel():
                storages.add(result.untyped_storage())
            return result

    model, storages = nn.Linear(16, 32), set()
    losses = model(torch.randn(3, 100, 16)).tanh().sum((1, 2))
    with Results():
        bridge.clipped_backward(losses, model, 1.0)
    assert len(storages) == 1


def test_to_give_up_the_factors_of_a_large_weight_is_worth_a_warning(monkeypatch):
    monkeypatch.setattr("funclip.bridge._per_example.trace._MOST_DENSE", 4 * D * D - 1)
    model, losses, make = custom(floats(D), lambda x, w: x @ w.sin(), (D, D))
    with pytest.warns(UserWarning, match="aten.mul.*'0'"):
        compare(model, losses, make(4, 0))


@pytest.mark.parametrize(("limit", "dtype"), [(1e-3, torch.float32), (1e9, torch.bfloat16)])
def test_the_sums_are_in_bfloat16_where_the_bound_allows(limit, dtype):
    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            if "mm" in str(operator) and result.shape == (D, D):
                dtypes.append(result.dtype)
            return result

    model, dtypes = linear(), []
    with torch.autocast("cpu", torch.bfloat16):
        losses = model(x := torch.randn(4, D)).float().tanh().sum(1)
    with Products():
        bridge.clipped_backward(losses, model, limit)
    assert dtypes == [dtype]
    examples = by_loop(model, lambda y: model(y).tanh().sum(), x)
    assert_same_gradient(grads_of(model), clipped_mean(examples, limit), 0.02)


@pytest.mark.parametrize("way", ["eager", "grouped_mm"])
def test_a_load_balancing_loss_is_refused(way):
    model, _, make = experts(way)
    output = model(make(3, 5), output_router_logits=True)
    with pytest.raises(ValueError, match="examples mix"):
        bridge.clipped_backward(output.logits.mean((1, 2)) + output.aux_loss, model, 1.0)
