"""No outcome of `clipped_backward` depends on two sizes being equal, or on one being zero."""

import pytest
import torch
from looping import compare, compare_by_loss, quietly
from torch import nn
from torch.nn import functional as F

from funclip import bridge

WIDTH, CLASSES, TOKENS = 3, 4, 5
# The batch takes every other size in turn, and one more.
batch_sizes = pytest.mark.parametrize("count", range(2, 7))


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.f = nn.Linear(WIDTH, WIDTH)
        self.g = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.Tanh())
        self.register_buffer("classes", torch.randn(CLASSES, WIDTH))
        self.double()

    def encoded(self):
        return self.g(self.classes)


def total(y):
    return y[..., None].flatten(1).sin().sum(1)


def labels(x, first=0):
    """All different, for as long as there are enough classes."""
    return (first + torch.arange(len(x))) % CLASSES


def attend(queries, memory):
    memory = memory[None, None]
    return F.scaled_dot_product_attention(queries[None, None], memory, memory)[0, 0]


def contrast(a, b):
    return F.cross_entropy(a @ b.T, torch.arange(len(a)), reduction="none")


APART = {
    "scores": lambda m, x: m.f(x) @ m.encoded().T,
    "scores, transposed": lambda m, x: (m.encoded() @ m.f(x).T).T,
    "one encoder": lambda m, x: m.g(x) @ m.encoded().T,
    "memory": lambda m, x: (m.f(x) @ m.encoded().T).softmax(1) @ m.encoded(),
    "attention": lambda m, x: attend(m.f(x), m.encoded()),
    "cdist": lambda m, x: torch.cdist(m.f(x), m.encoded()),
    "scores and a centre": lambda m, x: m.f(x) @ (c := m.encoded()).T + c[labels(x), :1],
    "two look-ups": lambda m, x: (c := m.encoded())[labels(x)] * c[labels(x, 1)] * x,
    "a scaled look-up": lambda m, x: (c := m.encoded()).exp()[labels(x)] * c[labels(x)] * c[0],
    "gather": lambda m, x: m.encoded().gather(0, labels(x)[:, None].expand_as(x)) * x,
    "a made weight": lambda m, x: x @ (m.f.weight @ m.classes.T),
    "bilinear": lambda m, x: F.bilinear(x, m.f(x), m.encoded()[..., None] * m.f.weight),
}


@quietly
@batch_sizes
@pytest.mark.parametrize("name", APART)
def test_what_all_examples_share_may_have_any_size(name, count):
    model, x = Towers(), torch.randn(count, WIDTH).double()
    compare_by_loss(model, lambda: total(APART[name](model, x)))


@batch_sizes
def test_scores_against_the_classes_in_a_buffer_need_no_warning(count):
    model, x = Towers(), torch.randn(count, TOKENS, WIDTH).double()
    for batch in (x, x[:, 0]):
        compare(model, lambda x: total(model.f(x) @ model.encoded().T), batch, 1e-6)


@batch_sizes
@pytest.mark.parametrize(
    "function",
    [
        lambda m, x, other: m.f(x) @ m.g(other[:CLASSES]).T,
        lambda m, x, other: contrast(m.f(x), m.g(x + 1)),
        lambda m, x, other: contrast(m.f(x), m.g(torch.cat([x, other]))),
        lambda m, x, other: contrast(m.f(x), m.g((x + 1).requires_grad_())),
        lambda m, x, other: torch.cdist(m.f(x), m.g(x + 1)),
        lambda m, x, other: (x @ x.T) @ m.f(x),
    ],
    ids=["classes", "two towers", "more negatives", "an input with a gradient", "cdist", "a graph"],
)
def test_encoded_rows_that_may_be_other_examples_are_exact_and_worth_a_warning(function, count):
    """Their graph is that of the classes in a buffer."""
    model, (x, other) = Towers(), torch.randn(2, 9, WIDTH).double()
    with pytest.warns(UserWarning, match="contrastive loss, the examples mix.*buffer"):
        compare_by_loss(model, lambda: total(function(model, x[:count], other)))


MIXED = {
    "one tower": lambda m, x: contrast(y := m.f(x), y),
    "both ways": lambda m, x: (s := m.f(x) @ m.g(x).T).logsumexp(0) + s.logsumexp(1),
    "mean": lambda m, x: (y := m.f(x)) - y.mean(0),
    "softmax": lambda m, x: m.f(x).softmax(0),
    "norm": lambda m, x: F.layer_norm(m.f(x).T, [len(x)]).T,
    "mixup": lambda m, x: (y := m.f(x)) + y[torch.arange(len(x)) - 1],
    "attention": lambda m, x: attend(y := m.f(x), y),
    "convolution": lambda m, x: (
        F.conv1d(m.f(x).T, m.classes[:, None].expand(-1, 3, -1), None, 1, 1).T
    ),
}


@batch_sizes
@pytest.mark.parametrize("name", MIXED)
def test_examples_that_are_seen_to_mix_are_refused_at_any_size(name, count):
    model, x = Towers(), torch.randn(count, WIDTH).double()
    with pytest.raises(ValueError, match="examples mix"):
        bridge.clipped_backward(total(MIXED[name](model, x)), model, 1.0)
    assert all(p.grad is None for p in model.parameters())


ZERO, NONE = torch.tensor(0), torch.zeros(0, dtype=int)


def by_row(function):
    return lambda m, x: torch.stack([function(row) for row in m.f(x)])


SMALL = {
    "gather on a scalar": by_row(lambda y: y[1].gather(0, ZERO)),
    "gather by a scalar": by_row(lambda y: y.gather(0, ZERO)),
    "gather of one from a scalar": by_row(lambda y: y[1].gather(0, ZERO[None])),
    "select on a scalar": by_row(lambda y: y[1].index_select(0, ZERO)),
    "select by a scalar": lambda m, x: m.f(x).index_select(0, ZERO + 1) * (x[:, :1] == x[1, 0]),
    "scatter on a scalar": by_row(lambda y: y[1].scatter_add(0, ZERO, y[2])),
    "unfold on a scalar": by_row(lambda y: y[1].unfold(0, 1, 1)),
    "axes of a scalar": by_row(lambda y: y[1].cumsum(0).flip(0).sort(0).values.max(0).values),
    "a scalar for all": lambda m, x: x * m.f.bias[0].gather(0, ZERO),
    "no tokens": lambda m, x: m.f(x) + m.g(x[:, None][:, :0]).sum(1),
    "no features": lambda m, x: (y := m.f(x)) + y[:, :0] @ m.encoded()[:0],
    "no classes": lambda m, x: torch.cat([y := m.f(x), y @ m.g(m.classes[:0]).T], 1),
    "none picked": lambda m, x: torch.cat([y := m.f(x), y[:, NONE]], 1),
    "none gathered": lambda m, x: m.f(x) + m.g(x).gather(1, NONE).sum(),
    "none scattered": lambda m, x: m.f(x).scatter_add(1, NONE.view(0, 0), m.g(x)[:0, :0]),
    "no rows to normalize": lambda m, x: m.f(x) + F.group_norm(m.g(x)[:0], 1, m.f.bias).sum(),
    "no ids": lambda m, x: m.f(x) + F.embedding(NONE.expand(len(x), 0), m.encoded()).sum(1),
    "no system": lambda m, x: m.f(x) + torch.linalg.solve(w := m.f.weight[:0, :0], w).sum(),
    "nothing at all": lambda m, x: m.f(x)[:, :0],
}


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("name", SMALL)
def test_scalars_and_tensors_of_size_zero(name, count):
    model, x = Towers(), torch.randn(count, WIDTH).double()
    compare_by_loss(model, lambda: total(SMALL[name](model, x)))


@pytest.mark.parametrize("count", [1, 3])
def test_a_parameter_of_size_zero(count):
    """As an adapter of rank zero has."""
    shapes = (WIDTH, WIDTH), (WIDTH, 0), (0, WIDTH), (0,)
    model = w, a, b, bias = nn.ParameterList(torch.randn(x).double() for x in shapes)
    x = torch.randn(count, TOKENS, WIDTH).double()
    compare(model, lambda x: total(x @ w + (x @ a + bias) @ b), x, 1e-6)
    compare(model, lambda x: total(x @ (w + a @ b)), x, 1e-6)
