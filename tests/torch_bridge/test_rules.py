"""Each rule by itself, against a pass that seeds one example."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import assert_close
from torch.nn import functional as F

from funclip.bridge._per_example.layers import LAYERS
from funclip.bridge._per_example.owners import Ledger
from funclip.bridge._per_example.rules import RULES
from funclip.bridge._per_example.sums import SCATTERS, SUMS
from funclip.bridge._per_example.trace import Trace
from funclip.bridge._per_example.unsummed import Unsummed

aten, COUNT = torch.ops.aten, 3
SHAPE = COUNT, 4, 4, 4
ORDER, PICKS = torch.tensor([2, 0, 1]), torch.tensor([1, 1, 3])


def data(*shape):
    return torch.randn(shape or SHAPE, generator=torch.Generator().manual_seed(len(shape)))


def rows(g):
    return g.reshape(-1, 4)


def backward_of(function, *shapes):
    """Whichever operators autograd uses for it."""

    def run(g):
        with torch.enable_grad():
            inputs = [data(*shape).to(g.device).requires_grad_() for shape in (SHAPE, *shapes)]
            y = function(*inputs)
        return torch.autograd.grad(y, inputs, g.flatten(1)[:, : y[0].numel()].reshape(y.shape))

    return run


def statistics(x):
    return x.mean((0, 2, 3)), x.var((0, 2, 3))


ELEMENTWISE = "elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish silu"
ELEMENTWISE += " sigmoid softplus softshrink tanh relu"
LOSSES = "huber_loss mse_loss smooth_l1_loss soft_margin_loss"
CASES = {
    **{name: backward_of(getattr(F, name)) for name in ELEMENTWISE.split()},
    **{
        name: backward_of(lambda x, name=name: getattr(F, name)(x, data().sign(), reduction="none"))
        for name in LOSSES.split()
    },
    "probabilities": backward_of(
        lambda x: (
            F.binary_cross_entropy(p := x.sigmoid(), data().sigmoid(), reduction="none") + p.logit()
        )
    ),
    "noise": lambda g: (
        aten.native_dropout_backward(g, data() > 0, 2.0),
        aten.rrelu_with_noise_backward(g, data(), data(), 0.1, 0.3, True, False),
    ),
    "prelu": backward_of(F.prelu, (4,)),
    "arithmetic": lambda g: (g + g.mT, g - 2 * g, torch.rsub(g, g / 3), -g.double(), g.clone()),
    "masks": lambda g: (g.where(data() > 0, 0), g.masked_fill(data() > 0, 0), g.nan_to_num()),
    "logarithms": lambda g: (g.xlogy(data().exp()), torch.special.xlog1py(g, data().exp())),
    "triangles": lambda g: (g.tril(), g.triu()),
    "complex": lambda g: torch.view_as_real(torch.complex(g, g.mT).conj_physical()),
    "fft": lambda g: torch.fft.irfft(torch.fft.fft(torch.fft.rfft(g), dim=1)),
    "softmax": backward_of(lambda x: x.softmax(1) + x.log_softmax(-1)),
    "glu": backward_of(F.glu),
    "cumsum": lambda g: g.cumsum(2),
    "unfold": backward_of(lambda x: x.unfold(2, 2, 2)),
    "flips": lambda g: (g.flip(0), g.flip(1), g.roll(1, 0), g.roll(1, 2), g.roll(5)),
    "pads": lambda g: (F.pad(g, (1, 1)), F.pad(rows(g), (0, 0, 2, -3))),
    "slices": lambda g: (
        aten.slice_backward(g, [7, 4, 4, 4], 0, 1, 7, 2),
        aten.slice_backward(g, [3, 4, 4, 6], 3, 1, 5, 1),
        aten.select_backward(g[1], SHAPE, 0, 2),
        aten.select_backward(g[:, 0], SHAPE, 1, -1),
    ),
    "joins": lambda g: (
        torch.cat([g, torch.zeros(SHAPE)], 1),
        torch.cat([g, g[1:]]),
        torch.stack([g, g.flip(0)], 2),
        torch.stack(g.unbind()),
    ),
    "picks": lambda g: (
        g[ORDER],
        g[:, PICKS],
        g[ORDER, :, PICKS],
        g[data(3, 4) > 0],
        g.index_select(0, ORDER),
        g.gather(0, data().argsort(0)),
        g.gather(2, data().argsort(2)[:2]),
    ),
    "puts": lambda g: (
        torch.zeros(SHAPE).index_put((ORDER, PICKS), g[:, 0], True),
        aten._index_put_impl_(torch.zeros(SHAPE), [None, PICKS], g[:, :3], True),
        torch.zeros(SHAPE).index_put((data(3, 4) > 0,), g[data(3, 4) > 0]),
        torch.zeros(SHAPE).index_add(0, ORDER, g),
        torch.zeros(4, 4, 4, 4).index_add(0, PICKS, g),
        torch.zeros(SHAPE).scatter(0, data().argsort(0), g),
        torch.zeros(SHAPE).scatter_add(3, data().argsort(3) // 2, g),
    ),
    "writes": lambda g: (
        torch.zeros(6, 4, 4, 4)[1::2].copy_(g)._base,
        g.clone()[:1].copy_(g[2:])._base,
        g.clone()[..., :2].zero_()._base,
    ),
    "products": lambda g: (
        rows(g) @ data(4, 5),
        data(48, 5).T @ rows(g),
        rows(g).T @ data(48, 5),
        g @ data(),
        g.permute(1, 2, 3, 0).flatten(0, 1) @ data(16, 3, 2),
        rows(g) @ data(4),
        rows(g).T @ data(48),
    ),
    "grouped": lambda g: (
        aten._grouped_mm(rows(g), data(2, 4, 4), offs := torch.tensor([20, 48]).int()),
        aten._grouped_mm(rows(g).T, data(48, 4), offs),
    ),
    "sums": lambda g: (g.sum(), g.sum(0), g.sum((0, 2), True), g.sum(3), rows(g).sum(0)),
    "embedding": lambda g: aten.embedding_dense_backward(g, data(3, 4, 4).argsort(), 9, 1, False),
    "attention": backward_of(lambda x: F.scaled_dot_product_attention(x, x, x)),
    "pools": backward_of(lambda x: F.interpolate(F.max_pool2d(x, 2) + F.avg_pool2d(x, 2), 3)),
    "convolution": backward_of(F.conv2d, (2, 4, 3, 3), (2,)),
    "layer norm": backward_of(lambda x, *affine: F.layer_norm(x, [4], *affine), (4,), (4,)),
    "RMS norm": backward_of(lambda x, gain: F.rms_norm(x, [4, 4], gain), (4, 4)),
    "group norm": backward_of(lambda x, *affine: F.group_norm(x, 2, *affine), (4,), (4,)),
    "batch norm": backward_of(lambda x, w: F.batch_norm(x, *statistics(x.detach()), w), (4,)),
    "instance norm": backward_of(lambda x, w: F.instance_norm(x, weight=w), (4,)),
    "oneDNN's LSTM": backward_of(
        lambda x, *w: torch.lstm(
            x[:, 0], [x.new_zeros(1, 3, 2)] * 2, w, False, 1, 0, True, False, True
        )[0],
        (8, 4),
        (8, 2),
    ),
}


def instance_norm(operator, *more):
    def run(g):
        g, x = g.reshape(1, 12, 16), data(1, 12, 16)
        return operator(x, g, data(12), None, None, x.mean((0, 2)), data(12).exp(), 1e-5, *more)

    return run


# Operators that the CPU has no kernel for, and what torch's source says that each computes.
def _rms_norm(g, x, shape, scale, gain, wanted):
    inner = (g * gain * x).mean(-1, keepdim=True)
    return (g * gain - x * inner * scale**2) * scale, rows(g * x * scale).sum(0)


def _batch_norm(x, g, gain, *rest):
    return aten.native_batch_norm_backward(g, x, gain, *rest[:4], True, rest[4], [True] * 3)


def _lstm_cell(hidden, cell, before, after, workspace, has_bias):
    gates = (hidden + cell).repeat(1, 4) * workspace
    return gates, cell * before, gates.sum(0)


def _gru_cell(hidden, workspace, has_bias):
    gates = [hidden.repeat(1, 3) * x for x in (workspace[:, :12], workspace[:, 8:])]
    return *gates, hidden * 2, *(x.sum(0) for x in gates)


def _convolution(x, g, weight, padding, *rest):
    *extra, stride, dilation, groups, wanted = rest
    settings = stride, padding, dilation, bool(extra), [0, 0], groups, [True] * 3
    return aten.convolution_backward(g, x, weight, [4], *settings)[: len(wanted)]


ONES = [1, 1]
ELSEWHERE = {
    "_fused_rms_norm_backward": (
        _rms_norm,
        lambda g: aten._fused_rms_norm_backward(g, data(), [4], data(3, 4, 4, 1), data(4), ONES),
    ),
    "linear_backward": (
        lambda x, g, w, _: (g @ w, rows(g).T @ rows(x), rows(g).sum(0)),
        lambda g: aten.linear_backward(data(), g, data(4, 4), [True] * 3),
    ),
    "cudnn_batch_norm_backward": (
        _batch_norm,
        instance_norm(aten.cudnn_batch_norm_backward, torch.empty(0)),
    ),
    "miopen_batch_norm_backward": (_batch_norm, instance_norm(aten.miopen_batch_norm_backward)),
    "_thnn_fused_lstm_cell_backward_impl": (
        _lstm_cell,
        lambda g: aten._thnn_fused_lstm_cell_backward_impl(
            rows(g), 2 * rows(g), data(48, 4), data(48, 4), data(48, 16), True
        ),
    ),
    "_thnn_fused_gru_cell_backward": (
        _gru_cell,
        lambda g: aten._thnn_fused_gru_cell_backward(rows(g), data(48, 20), True),
    ),
    "mps_convolution_backward": (
        _convolution,
        lambda g: aten.mps_convolution_backward(
            data(), g, data(4, 4, 3, 3), ONES, ONES, ONES, 1, [True] * 3
        ),
    ),
    "mps_convolution_transpose_backward": (
        _convolution,
        lambda g: aten.mps_convolution_transpose_backward(
            data(), g, data(4, 4, 3, 3), ONES, [0, 0], ONES, ONES, 1, [True] * 2
        ),
    ),
}
CASES["batch norm, as one operator"] = lambda g: aten.batch_norm_backward(
    g, x := data(), data(4), *statistics(x), *statistics(x), False, 1e-5, [True] * 3, torch.empty(0)
)


class Noting(Trace):
    def __init__(self):
        super().__init__(COUNT, copies_factors=False)
        self.names = set()

    def _of_owned(self, call, name):
        self.names.add(name)
        return super()._of_owned(call, name)


def check(function, device="cpu"):
    """Returns the names of the operators that it used."""

    def listed(results):
        return [results] if isinstance(results, torch.Tensor) else list(results)

    grad, trace = torch.randn(SHAPE, device=device), Noting()
    trace.ledger.write(grad, np.arange(COUNT).reshape(-1, 1, 1, 1))
    with torch.no_grad(), torch.autograd.set_multithreading_enabled(False), trace:
        results = listed(function(grad))
    assert not trace.slow
    for example in range(COUNT):
        alone = grad * (torch.arange(COUNT, device=device) == example).view(-1, 1, 1, 1)
        for x, expected in zip(results, listed(function(alone)), strict=True):
            if isinstance(x, Unsummed):
                share = x.each()[example]
            else:
                share = x.cpu() * torch.from_numpy(np.asarray(trace.ledger.read(x) == example))
            assert_close(share.cpu(), expected.cpu(), 1e-4, 1e-4)
    return trace.names


@pytest.mark.parametrize("name", CASES)
def test_a_rule(name):
    assert check(CASES[name])


@pytest.mark.parametrize("name", ELSEWHERE)
@pytest.mark.filterwarnings("ignore:.*Overriding a previously registered kernel")
def test_a_rule_for_another_device_with_a_kernel_that_stands_in(name):
    kernel, function = ELSEWHERE[name]
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(name, kernel, "CPU")
        assert name in check(function)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ["attention", "convolution", "RMS norm", "instance norm"])
def test_gpu_kernels_have_rules(name):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert check(CASES[name], "cuda")


def test_no_rule_lacks_a_case():
    used = set(ELSEWHERE).union(*map(check, CASES.values()))
    composite = {
        "mish_backward",
        "silu_backward",
        "rsub",
        "conj_physical",
    }  # in some versions of torch
    assert set(RULES | SUMS | SCATTERS | LAYERS) - used <= composite


@given(st.integers(0, 10**6))
def test_every_view_has_the_owners_of_its_memory(seed):
    rng, ledger = random.Random(seed), Ledger()
    shape = [rng.choice([1, 2, 3, 4]) for _ in range(3)]
    base = torch.empty_permuted(shape, rng.sample(range(3), 3))

    def write(x):
        sizes = [rng.choice([1, n]) for n in x.shape]
        owners = np.array([rng.randrange(-1, 3) for _ in range(np.prod(sizes, dtype=int))])
        ledger.write(x, owners.reshape(sizes))
        x.copy_(torch.from_numpy(owners.reshape(sizes)))

    def view(x):
        for _ in range(3):
            axis = rng.randrange(x.ndim)
            start = rng.randrange(x.shape[axis])
            x = x.movedim(axis, 0)[start :: rng.choice([1, 2])] if rng.random() < 0.6 else x.mT
        return x

    write(base)
    for _ in range(3):
        flat = base.as_strided([base.numel()], [1])
        for x in (base, flat, view(base), view(base)[None].expand(2, -1, -1, -1)):
            assert np.array_equal(np.broadcast_to(ledger.read(x), x.shape), x)
        write(view(base))
