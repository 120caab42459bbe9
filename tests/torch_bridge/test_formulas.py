"""`clipped_backward` through torch's own formulas: losses, densities, algebra, complex values."""

import pytest
import torch
from looping import compare, compare_by_loss, quietly
from torch import distributions as dist
from torch import fft, linalg, nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import orthogonal

from funclip import bridge

WIDTH = 4
EYE = torch.eye(WIDTH).double()


def simplex(a):
    return a.softmax(-1)


def positive(a):
    return a[..., None] * a[..., None, :] + EYE


def square(a, b):
    return a[..., None] * b[..., None, :].cos() + 4 * EYE


def convolved(a, b):
    return fft.irfft(fft.rfft(a, 2 * WIDTH) * fft.rfft(b, 2 * WIDTH))


# Each takes two tensors that train, with a row for each example.
QUICK = {
    "kl_div": lambda a, b: F.kl_div(a.log_softmax(1), simplex(b), reduction="none"),
    "Beta": lambda a, b: dist.Beta(a.exp(), b.exp()).log_prob(b.sigmoid()),
    "Gamma": lambda a, b: dist.Gamma(a.exp(), b.exp()).log_prob(b.cosh()),
    "Dirichlet": lambda a, b: dist.Dirichlet(a.exp()).log_prob(simplex(b)),
    "Poisson": lambda a, b: dist.Poisson(a.exp(), validate_args=False).log_prob(b.exp()),
    "StudentT": lambda a, b: dist.StudentT(a.exp(), b).log_prob(a),
    "two Betas": lambda a, b: dist.kl_divergence(dist.Beta(a.exp(), 2), dist.Beta(3, b.exp())),
    "xlog1py": lambda a, b: torch.special.xlog1py(a, b.exp()),
    "gaussian_nll": lambda a, b: F.gaussian_nll_loss(a, b, b.exp(), reduction="none"),
    "soft labels": lambda a, b: F.cross_entropy(a, simplex(b), reduction="none"),
    "soft bits": lambda a, b: F.binary_cross_entropy(a.sigmoid(), b.sigmoid(), reduction="none"),
    "polar": lambda a, b: torch.polar(a.exp(), b).sqrt().conj().imag,
}
SLOW = {
    "logcumsumexp": lambda a, b: (a * b).logcumsumexp(1),
    "FFT convolution": convolved,
    "stft": lambda a, b: torch.stft(a * b, 2, 1, window=EYE[0, :2] + 1, return_complex=True).abs(),
    "matrix_exp": lambda a, b: linalg.matrix_exp(square(a, b) / 4),
    "MultivariateNormal": lambda a, b: dist.MultivariateNormal(b, positive(a)).log_prob(a),
    "triangular_solve": lambda a, b: linalg.solve_triangular(square(a, b), positive(a), upper=True),
    "householder_product": lambda a, b: linalg.householder_product(square(a, b) / 4, b),
    "complex qr": lambda a, b: linalg.qr(torch.complex(square(a, b), positive(b))).Q.imag,
    "complex lstsq": lambda a, b: (
        linalg.lstsq(torch.complex(square(a, b), positive(b)), (1j * a)[..., None]).solution.real
    ),
}


def of_two_layers(function):
    def losses(x):
        return function(f(x).tanh(), g(x).tanh())[..., None].flatten(1).sin().sum(1)

    model = f, g = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2)).double()
    return model, losses


@pytest.mark.parametrize("count", [3, WIDTH])
@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(x, marks=quietly) for x in SLOW)])
def test_a_formula_with_both_sides_training(name, count):
    model, losses = of_two_layers((QUICK | SLOW)[name])
    compare(model, losses, torch.randn(count, WIDTH).double(), 1e-6)


@quietly
@pytest.mark.parametrize("name", ["kl_div", "logcumsumexp", "FFT convolution"])
def test_a_nan_example_adds_nothing_there(name):
    model, losses = of_two_layers((QUICK | SLOW)[name])
    x = torch.randn(4, WIDTH).double()
    x[2] = torch.nan
    compare(model, losses, x, 1e-6, bad=2)


def test_the_warning_names_the_formula_that_runs_again():
    model, losses = of_two_layers(SLOW["logcumsumexp"])
    with pytest.warns(UserWarning, match="no quick way through the node LogcumsumexpBackward"):
        bridge.clipped_backward(losses(torch.randn(3, WIDTH).double()), model, 1.0)


@quietly
@pytest.mark.parametrize("name", [*QUICK, *SLOW])
def test_a_formula_that_makes_a_weight(name):
    model, losses = of_two_layers((QUICK | SLOW)[name])
    rows = torch.randn(WIDTH, WIDTH).double()
    compare(model, lambda x: (x @ losses(rows)).sin(), torch.randn(WIDTH, WIDTH).double(), 1e-6)


@quietly
@pytest.mark.parametrize("way", ["matrix_exp", "cayley", "householder"])
@pytest.mark.parametrize("count", [3, WIDTH])
@pytest.mark.parametrize("outputs", [2, WIDTH])
def test_an_orthogonal_weight(way, count, outputs):
    model = orthogonal(nn.Linear(WIDTH, outputs).double(), orthogonal_map=way)
    compare(model, lambda x: model(x).sin().sum(1), torch.randn(count, WIDTH).double(), 1e-6)


@quietly
@pytest.mark.parametrize("count", [3, WIDTH])
def test_an_fft_convolution_with_a_kernel_that_trains(count):
    model = f, kernel = nn.ParameterList([nn.Linear(WIDTH, WIDTH), torch.randn(2, WIDTH)]).double()
    x = torch.randn(count, 2, WIDTH).double()
    compare(model, lambda x: convolved(f(x), kernel).sin().sum((1, 2)), x, 1e-6)


def turned_in_place(z):
    z = z.clone()
    z.imag.mul_(2)
    return z


@quietly
@pytest.mark.parametrize(
    "change",
    [torch.clone, torch.conj, torch.exp, fft.fft, turned_in_place, lambda z: z[:, None] @ z[None]],
)
def test_two_examples_that_share_a_complex_value(change):
    model = nn.ParameterList([torch.randn(1, 2).double()])

    def losses():
        z = change(torch.view_as_complex(model[0])).resolve_conj()
        return torch.view_as_real(z).flatten() * torch.tensor([3, 4])

    compare_by_loss(model, losses)


def test_the_parts_of_a_complex_value_may_be_two_examples_rows():
    model, x = nn.Linear(WIDTH, WIDTH).double(), torch.randn(2, WIDTH).double()
    compare_by_loss(model, lambda: torch.view_as_real(torch.complex(*model(x))).sin().sum(0))


@pytest.mark.parametrize(
    "hook", [lambda g: g.sum(1).unsqueeze_(1).expand_as(g), lambda g: (2 * g).t_()]
)
def test_a_sum_over_examples_may_change_its_shape_in_place(hook):
    def losses(x):
        weight = 2 * model.weight
        weight.register_hook(hook)
        return (x @ weight).sin().sum(1)

    model = nn.Linear(WIDTH, WIDTH, bias=False).double()
    compare(model, losses, torch.randn(3, WIDTH).double(), 1e-6)
