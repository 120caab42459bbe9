"""Layouts, dtypes and alignments; and what is copied, kept or compiled."""

import gc
import math
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import jax
import optax
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import assert_close, true_norm, wide
from tensors import grads_of, holding
from torch.multiprocessing.reductions import StorageWeakRef

import funclip
from funclip import bridge
from funclip._base.order import Order
from funclip.bridge._distributed.gradients import collect
from funclip.bridge._distributed.groups import Groups
from funclip.bridge._grads import measure

pytestmark = pytest.mark.routes
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.cfloat, torch.cdouble]
LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.permute(3, 1, 0, 2),
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "stepped": lambda x: x[..., ::2],
    "one long stepped row": lambda x: x.view(1, -1)[:, ::2],
    "expanded": lambda x: x[:1].expand(x.shape),
    "misaligned": lambda x: x.view(-1)[3:-2],
    "conjugate": lambda x: x.conj(),
    "negative bit": lambda x: x._neg_view(),
    "requires grad": lambda x: x.requires_grad_(),
    "scalar": lambda x: x[0, 0, 0, 1],
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_is_clipped_in_place(device, dtype, layout):
    for width in (6, 3000):  # small, and large enough for XLA to read in half precision
        grad = LAYOUTS[layout](torch.randn(2, 3, 5, width, dtype=dtype, device=device))
        params, before, address = holding(grad), wide(grad), grad.data_ptr()
        norm = bridge.clip_grad_norm_(params, true_norm(before) / 4)
        assert_close(norm, true_norm(before))
        assert params[0].grad is grad
        assert grad.data_ptr() == address
        assert_close(grad, before / 4, rtol=1e-4, atol=1e-7)


def test_memory_around_a_gradient_is_untouched(device):
    memory = torch.full((100_000,), 7.0, device=device)
    bridge.clip_grad_norm_(holding(memory[1:-1:2]), 1.0)
    assert (memory[::2] == 7).all()
    assert memory[-1] == 7


def test_mixed_dtypes(device):
    grads = [torch.randn(50, dtype=dtype, device=device) for dtype in DTYPES]
    expected = true_norm(grads)
    assert_close(bridge.clip_grad_norm_(holding(*grads), 1.0), expected, rtol=1e-12)
    assert_close(true_norm(grads), 1, rtol=1e-3)
    assert not jax.config.jax_enable_x64


def repeated_row(device="cpu", dtype=torch.float32):
    values = torch.tensor([[3.0], [4.0]], dtype=dtype)
    return torch.sparse_coo_tensor([[1, 1]], values, (3, 1), check_invariants=True).to(device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_sparse_gradient_adds_its_repeats_and_stays_sparse(device, dtype):
    grad = repeated_row(device, dtype)
    params = holding(grad)
    assert bridge.get_total_norm(grad, -math.inf) == 0
    assert bridge.clip_grad_norm_(params, 3.5) == 7
    assert params[0].grad is grad
    assert_close(grad, [0, 3.5, 0])
    bridge.clip_grad_value_(params, 3.0)
    assert params[0].grad is grad
    assert_close(grad, [0, 3, 0])


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_a_compressed_sparse_gradient():
    weight = torch.tensor([[3.0, 0], [0, 4]]).to_sparse_csr().requires_grad_()
    weight.grad = weight.detach().clone()
    assert bridge.clip_grad_norm_(weight, 1.0) == 5
    assert_close(weight.grad, [0.6, 0, 0, 0.8])


def test_the_norm_is_of_the_values_at_the_call(device):
    grads = [torch.ones(n, device=device) for n in (10**7, 2**15, 9)]
    for _ in range(5):
        norm = bridge.get_total_norm([grad.fill_(1) for grad in grads])
        for grad in grads:
            grad.zero_()
        assert_close(norm, math.sqrt(10**7 + 2**15 + 9))


@pytest.mark.parametrize(("dtype", "order"), [(torch.float32, 1), (torch.bfloat16, 2)])
@pytest.mark.parametrize("offset", [0, 1])
def test_xla_reads_torchs_own_memory(monkeypatch, dtype, order, offset):
    grad = torch.ones(2**20 + 99, dtype=dtype)[offset:]
    addresses, original = [], measure.array_norms

    def watched(arrays, *arguments, **options):
        addresses.append(arrays[0].unsafe_buffer_pointer())
        return original(arrays, *arguments, **options)

    monkeypatch.setattr(measure, "array_norms", watched)
    bridge.get_total_norm(grad, order)
    assert 0 <= addresses[0] - grad.data_ptr() < 64


def test_pinned_memory_crosses_as_the_cpu_s(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda _: True)
    assert bridge.get_total_norm(torch.ones(2**20).bfloat16()) == 2**10


@pytest.mark.parametrize("general", [False, True])
def test_no_reference_to_a_gradient_is_kept(device, general):
    params = holding(torch.ones(10**5, device=device), torch.ones(3, device=device))
    storages = [StorageWeakRef(g.untyped_storage()) for g in grads_of(params)]
    clipper = bridge.Clipper(params, optax.trace(0.5) if general else funclip.clip_by_leaf_norm(1))
    clipper()
    bridge.clip_grad_norm_(params, 1.0)
    for p in params:
        p.grad = None
    gc.collect()
    assert all(storage.expired() for storage in storages)


def test_changing_limits_experts_and_sparse_rows_compile_nothing(compiles):
    experts = holding(*(torch.ones(n) for n in [70_000, 7, 300] * 5))
    table = torch.nn.Embedding(5000, 16, sparse=True)
    params = [*experts, table.weight]
    clipper = bridge.Clipper(params, funclip.clip_by_leaf_norm(1.0))
    for step in range(12):
        for i, p in enumerate(experts):
            p.grad = torch.randn_like(p) if step == 0 or (i * step) % 5 < 2 else None
        table.zero_grad()
        table(torch.randint(5000, (1 + step * 300,))).sum().backward()
        expected = true_norm(grads_of(params))
        assert_close(
            bridge.get_total_norm([g for g in grads_of(params) if g is not None]), expected
        )
        assert_close(bridge.clip_grad_norm_(params, 1.0 + step), expected)
        clipper()
        if step == 0:
            compiles.clear()
    assert not compiles


def test_threads_do_not_disturb_each_other():
    def norms(value):
        return {float(bridge.get_total_norm(torch.full((100,), value))) for _ in range(100)}

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(norms, [1.0, 2.0])) == [{10}, {20}]


def test_a_first_call_in_inference_mode_spoils_no_later_one():
    def both():
        with torch.inference_mode():
            bridge.get_total_norm(torch.ones(4))
        return bridge.get_total_norm(torch.ones(4))

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(both).result() == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_equal_values_do_not_make_a_sum_drift(device, dtype):
    for size in (1000, 2048, 4095, 2**15, 2**20 + 1):
        for value in torch.rand(10) + 1:
            grad = torch.full((size,), value, dtype=dtype, device=device)
            assert_close(bridge.get_total_norm(grad), float(grad[0]) * size**0.5)


@pytest.mark.parametrize("order", [2, 1])
@given(seed=st.integers(0, 999), exponents=st.lists(st.integers(-30, 33), min_size=1, max_size=4))
def test_each_leaf_keeps_its_accuracy_beside_others_of_any_size(device, order, seed, exponents):
    torch.manual_seed(seed)
    sizes = torch.randint(1, 6000, (4,)).tolist()
    grads = [torch.randn(n, device=device) * 10.0**e for n, e in zip(sizes, cycle(exponents))]
    found = collect(holding(*grads), Groups()).norms(Order(order), by_part=True).values
    assert_close(list(found), [true_norm(grad, order) for grad in grads])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [1, 1e25, 1e-25])
def test_rows_and_blocks_and_the_values_around_them_add_up(size, dtype):
    memory = (torch.randn(2**22 + 2**17 + 77) * size).to(dtype)
    grads = [memory[3:-9], memory[-9:], memory[1 : 2**20 + 2].view(17, -1).T]
    assert_close(bridge.get_total_norm(grads), true_norm(grads))


def test_ever_new_sizes_compile_few_programs(compiles):
    memory = torch.ones(2**21, dtype=torch.bfloat16)
    for size in range(2**17, 2**21, 3933):  # 500 of them
        assert_close(bridge.clip_grad_norm_(holding(memory[:size]), math.inf), size**0.5)
    assert len(compiles) <= 32


def test_ever_new_numbers_of_tensors_compile_nothing(device, compiles):
    for count in range(1, 20):
        bridge.clip_grad_norm_(holding(*(torch.ones(2, device=device) for _ in range(count))), 1.0)
        compiles.clear() if count == 1 else None
    assert not compiles
