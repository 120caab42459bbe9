"""`clipped_backward` where no rule applies: other operators, custom functions and hooks."""

import gc
import weakref

import pytest
import torch
from awkward import TOKENS, D, chain, custom, floats, ids, linear
from looping import compare, compare_by_loss, quietly
from peers import need
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from funclip import bridge


def function(forward, backward):
    """A custom function, of a class of its own. `backward(grad, *saved inputs)`."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(context, *inputs):
            context.save_for_backward(*(x.clone() for x in inputs))
            return forward(*inputs)

        @staticmethod
        def backward(context, grad):
            return backward(grad, *context.saved_tensors)

    return Custom.apply


def hidden(x):
    """Its memory, as a kernel of someone's own has it."""
    return x.detach().numpy()


def in_numpy(grad, x, w):
    return tuple(map(torch.from_numpy, (hidden(grad) @ hidden(w).T, hidden(x).T @ hidden(grad))))


def overwrites_its_cotangent(grad, x):
    hidden(grad)[...] = hidden(grad)[::-1].copy()
    return grad


def half_hidden(grad, x):
    return grad + torch.from_numpy(hidden(grad) * 2)


def packed(x, f):
    """All the examples in one row, under a block mask."""
    owners = torch.arange(len(x)).repeat_interleave(x.shape[1])
    y = f(x).view(1, 1, -1, D)
    return F.scaled_dot_product_attention(y, y, y, owners[:, None] == owners).view_as(x)


def pooling(x):
    """A row for each example, of ones for some of its tokens."""
    return torch.block_diag(*(x[..., 0] > 0).float()[:, None])


def with_rotation(x, w):
    return torch.view_as_real(torch.fft.rfft(x) @ torch.view_as_complex(w))


def with_a_row_zeroed(x, w):
    w = w.clone()
    w[0] *= 0
    return x @ w


SLOW = {
    "embedding_bag": lambda: chain(ids, nn.EmbeddingBag(3000, D), linear()),
    "sparse": lambda: chain(ids, nn.Embedding(48, D, sparse=True), linear()),
    "attention": lambda: custom(TOKENS, packed, linear()),
    "mm": lambda: custom(
        TOKENS, lambda x, f: pooling(x).to_sparse() @ f(x).flatten(0, 1), linear()
    ),
    "mm.default": lambda: custom(TOKENS, with_rotation, (17, 4, 2)),
    "CopySlices": lambda: custom(floats(D), with_a_row_zeroed, (D, D)),
    "custom function": lambda: custom(
        floats(D), lambda x, f, w: function(torch.mm, in_numpy)(f(x), w) + x @ w, linear(), (D, D)
    ),
    "CustomBackward": lambda: custom(
        floats(D),
        lambda x, f, g: (
            g(x) + function(lambda y: y.flip(0), overwrites_its_cotangent)(f(x.flip(0)))
        ),
        linear(),
        linear(),
    ),
    "Custom": lambda: custom(
        TOKENS, lambda x, f: function(lambda y: 3 * y, half_hidden)(f(x)), linear()
    ),
}


@pytest.mark.parametrize("name", SLOW)
def test_it_is_exact_and_one_warning_names_the_operator_and_the_parameters(name):
    model, losses, make = SLOW[name]()
    for shape in [(4, 3), (4, 3), (3, 5)]:
        with pytest.warns(UserWarning, match=f"{name}.* on the way to .*'0") as caught:
            compare(model, losses, make(*shape))
        assert [x.filename.endswith("looping.py") for x in caught if "quick" in str(x)] == [True]


@quietly
def test_a_sparse_table_gets_a_sparse_gradient():
    model, losses, make = SLOW["sparse"]()
    bridge.clipped_backward(losses(make(4, 3)), model, 1.0)
    assert model[0].weight.grad.is_sparse


@quietly
def test_a_nan_example_behind_an_embedding_bag_is_left_out_alone():
    model, _, _ = SLOW["embedding_bag"]()
    x = ids(4, 3).float()
    x[2, 0] = torch.nan
    compare(model, lambda y: (model(y[:, 1:].long()) * y[:, :1]).sum(1), x, bad=2)


@pytest.mark.parametrize("way", ["by a matrix of ones", "by offsets, in a custom function"])
def test_pooling_whose_sizes_change_needs_no_slow_way(way):
    def pooled(x, f):
        if way == "by a matrix of ones":
            return pooling(x) @ f(x).flatten(0, 1)
        is_kept = x[..., 0] > 0
        sizes = is_kept.sum(1)
        total = function(
            lambda y: torch.stack([part.sum(0) for part in y.split(sizes.tolist())]),
            lambda grad, _: grad.repeat_interleave(sizes, 0),
        )
        return total(f(x[is_kept]))

    model, losses, make = custom(TOKENS, pooled, linear())
    for _ in range(3):
        x = make(4, 5)
        x[:, 0, 0] = 1
        compare(model, losses, x)


def overwrites_what_it_saved(grad, x):
    hidden(x)[...] *= 2 * hidden(grad)
    return x


def runs_its_own_pass(grad, x, layer):
    with torch.enable_grad():
        layer(x := x.detach().requires_grad_()).backward(grad)
    return x.grad


def clamped(y):
    y.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
    return y


def clamped_after(y):
    y.grad_fn.register_hook(lambda grads, _: (grads[0].clamp(-0.1, 0.1),))
    return y


def replaced_by_ones(y):
    y.register_hook(torch.ones_like)
    return y


flip_and_add = function(
    lambda y: y.flip(0) + 2 * y,
    lambda grad, _: 2 * grad + overwrites_its_cotangent(grad.clone(), _),
)


def doubled_in_place(x, f, g):
    (y := f(x)).register_hook(lambda grad: grad.mul_(2))
    return y + g(x)


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda x, f, g: function(torch.square, overwrites_what_it_saved)(f(x)), "overwrite"),
        (lambda x, f, g: function(g, lambda *a: runs_its_own_pass(*a, g))(f(x)), "of its own"),
        (
            lambda x, f, g: (
                f(x) + function(g, lambda *a: runs_its_own_pass(*a, g))(x.requires_grad_())
            ),
            "of its own",
        ),
        (lambda x, f, g: (y := f(x)) + flip_and_add(y), "examples mix"),
        (lambda x, f, g: g(clamped_after(f(x).logcumsumexp(1))), "A hook .* not linear"),
        (lambda x, f, g: g(clamped(f(x).logcumsumexp(1))), "clamp.* not linear"),
        (lambda x, f, g: g(replaced_by_ones(f(x).logcumsumexp(1))), "values of its own"),
        (
            lambda x, f, g: checkpoint(
                function(torch.mm, in_numpy), f(x), g.weight, use_reentrant=False
            ),
            "checkpoint",
        ),
        (
            lambda x, f, g: checkpoint(torch.logcumsumexp, f(x), 1, use_reentrant=False),
            "Logcumsumexp.*lies in a checkpoint",
        ),
        (lambda x, f, g: g(clamped(f(x))), "clamp.* not linear"),
        (doubled_in_place, "in place"),
    ],
)
def test_what_cannot_be_exact_is_refused_before_any_gradient_changes(forward, cause):
    model, losses, make = custom(floats(D), forward, linear(), linear())
    with pytest.raises(ValueError, match=cause):
        bridge.clipped_backward(losses(make(4, 0)), model, 1.0)
    assert all(p.grad is None for p in model.parameters())


def test_a_hidden_kernel_that_may_mix_the_examples_is_named_with_that_risk():
    model, losses, make = custom(floats(D), lambda x, f: flip_and_add(f(x)), linear())
    x = make(4, 0)
    with pytest.warns(UserWarning, match="CustomBackward.*the examples mix"):
        compare_by_loss(model, lambda: losses(x), 2e-5)


@pytest.mark.parametrize("count", [1, 2])
def test_reformer_is_refused(count):
    hf = need("transformers")
    sizes = {"hidden_size": 8, "feed_forward_size": 8, "attn_layers": ["local"]}
    model = hf.ReformerModel(hf.ReformerConfig(**sizes, axial_pos_embds=False)).train()
    with pytest.raises(ValueError, match="backward pass of its own"):
        bridge.clipped_backward(model(ids(count, 4))[0][:, 0, 0], model, 0.01)
    assert all(p.grad is None for p in model.parameters())


def test_a_custom_function_that_visibly_overwrites_what_it_saved_is_followed():
    square = function(torch.square, lambda grad, x: x.mul_(2 * grad))
    model, losses, make = custom(TOKENS, lambda x, f, g: g(square(f(x))), linear(), linear())
    compare(model, losses, make(4, 3))


def test_a_class_that_is_made_on_each_call_is_freed():
    model, double = linear(), function(lambda x: 2 * x, lambda grad, _: 2 * grad)
    bridge.clipped_backward(double(model(torch.ones(4, D))).sum(1), model, 1.0)
    cls = weakref.ref(double.__self__)
    del double
    gc.collect()
    assert cls() is None


def test_hooks_that_only_watch_change_nothing():
    model, losses, make = chain(TOKENS, linear(), nn.LayerNorm(D), linear())
    optimizer = bridge.stabilize(
        torch.optim.SGD(model.parameters()), model=model, track_examples=True
    )
    seen = []
    model[2].register_full_backward_hook(lambda _, __, grads: seen.append(grads[0].sum(0)))
    x = make(4, 3)
    compare(model, losses, x)
    optimizer.zero_grad()
    bridge.clipped_backward(losses(x), model, 1.0)
    optimizer.step()
    assert len(optimizer.suspects()) == 4
    assert torch.allclose(4 * seen[-1], sum(seen[:4]), atol=1e-5)
