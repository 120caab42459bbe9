"""Gradients that share memory are each clipped as if they stood alone."""

import optax
import pytest
import torch
from catalog import CLIPPERS, make
from hypothesis import given
from hypothesis import strategies as st
from oracles import assert_close, true_norm
from tensors import grads_of, holding

import funclip
from funclip import bridge
from funclip.bridge._grads.views import overlapping

pytestmark = pytest.mark.usefixtures("cpu_route")
SHARED = {
    "the same tensor": lambda x: [x, x],
    "partly overlapping": lambda x: [x[:4], x[2:]],
    "one inside another": lambda x: [x[1:5:2], x.view(2, 3).T],
    "windows of one tensor": lambda x: [x.unfold(0, 3, 1)],
    "sparse and dense": lambda x: [sparse([0, 0, 1, 2, 2, 2], x), x],
    "two sparse": lambda x: [sparse([0] * 6, x), sparse(list(range(6)), x)],
}


def sparse(rows, values):
    grad = torch.sparse_coo_tensor([rows], values, (6,), check_invariants=True)
    assert grad._values().data_ptr() == values.data_ptr()
    return grad


def clip_with(tx):
    return lambda params: bridge.Clipper(params, tx)()


@pytest.mark.parametrize("case", SHARED)
@pytest.mark.parametrize("name", ["drop-in", "global", "leaf", "value", "unitwise", "general"])
def test_it_gives_what_separate_copies_get(case, name):
    if name in ("unitwise", "general") and "sparse" in case:
        pytest.skip("these refuse sparse gradients")
    others = {
        "drop-in": lambda params: bridge.clip_grad_norm_(params, 1.0),
        "general": clip_with(optax.clip_by_block_rms(0.5)),
    }
    clip = clip_with(make(name)) if name in CLIPPERS else others[name]
    grads = SHARED[case](torch.tensor([3.0, -2.9, 1.0, 0.2, 5.0, -4.0]))
    alone, shared = holding(*(grad.clone() for grad in grads)), holding(*grads)
    assert_close((clip(shared), grads_of(shared)), (clip(alone), grads_of(alone)), atol=1e-6)


def test_sparse_embeddings_whose_outputs_are_added():
    tables = [torch.nn.Embedding(4, 2, sparse=True) for _ in range(2)]
    outputs = tables[0](torch.tensor([0, 0, 0])) + tables[1](torch.tensor([1, 2, 3]))
    (outputs * torch.full((3, 2), 5.0)).sum().backward()
    bridge.Clipper([table.weight for table in tables], funclip.clip_by_leaf_norm(1.0))()
    assert_close([true_norm(table.weight.grad) for table in tables], [1, 1])


def test_views_that_interleave_stay_views():
    matrix = torch.tensor([[3.0, 6.0], [4.0, 8.0]])
    bridge.Clipper(holding(*matrix.unbind(1)), funclip.clip_by_leaf_norm(1.0))()
    assert_close(matrix, [0.6, 0.6, 0.8, 0.8])


def test_a_fused_optimizer_is_not_given_shared_gradients_to_divide():
    memory = torch.tensor([3.0, 0.0, 4.0])
    params = holding(memory[:2], memory[1:], memory[2:])
    inner = torch.optim.SGD(params, 1.0, fused=True)
    bridge.GradientClippingOptimizer(inner, funclip.clip_by_global_norm(41**0.5 / 2)).step()
    assert_close(params, [-0.5, 1, 1, -1, -1], rtol=1e-5)


@given(st.lists(st.tuples(*[st.integers(1, 6)] * 3), min_size=1, max_size=4))
def test_overlaps_are_those_of_the_addresses(slices):
    addresses = torch.arange(50)
    views = [addresses[start::step][:count] for start, step, count in slices]
    sets = [set(view.tolist()) for view in views]
    expected = {i for i, a in enumerate(sets) for j, b in enumerate(sets) if i != j and a & b}
    assert overlapping(views, all(view.is_contiguous() for view in views)) == expected
