"""The bridge under torch's tracers and transforms, and under the caller's JAX settings."""

import math

import jax
import optax
import pytest
import torch
from oracles import assert_close, true_norm
from tensors import grads_of, holding
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import funclip
from funclip import bridge


def every_function(params, limit=1.0, module=bridge):
    first = module.clip_grad_norm_(params, limit * 4)
    module.clip_grad_value_(params, limit * 3)
    second = module.get_total_norm(grads_of(params), "inf")
    module.clip_grads_with_norm_(params, limit, second)
    return first, second


def test_meta_gradients_give_a_meta_norm_and_move_no_state():
    params = holding(torch.ones(3, device="meta", dtype=torch.float64))
    clipper = bridge.Clipper(params, funclip.zclip())
    for norm in (*every_function(params), clipper()):
        assert (norm.is_meta, norm.shape, norm.dtype) == (True, (), torch.float64)
    assert clipper.state_dict()["state"]["step_count"] == 0


def test_a_meta_gradient_beside_real_ones_is_passed_over():
    params = holding(torch.ones(3, device="meta"), [3, 4])
    assert_close([bridge.clip_grad_norm_(params, 1.0), params[1].grad], [5, 0.6, 0.8])


def test_fake_gradients_give_a_fake_norm_and_spoil_no_real_call():
    with FakeTensorMode():
        params = holding(torch.ones(3), torch.ones(10**6))
        norms = *every_function(params), bridge.Clipper(params, funclip.zclip())()
    for norm in (*norms, bridge.clip_grad_norm_(params, 1.0)):
        assert (type(norm), norm.shape) == (type(params[0].grad), ())
    assert bridge.clip_grad_norm_(holding([3, 4]), 1.0) == 5


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # inductor's own imports
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_whole_graph_compile_clips_as_torch_does(backend):
    torch.compiler.reset()
    compiled = torch.compile(every_function, fullgraph=True, backend=backend)
    for step in range(12):  # more limits than torch.compile would make graphs for
        ours, theirs = (holding([3, 4], [12]) for _ in range(2))
        norms = compiled(ours, 1.0 + step), every_function(theirs, 1.0 + step, torch.nn.utils)
        assert_close((norms[0], grads_of(ours)), (norms[1], grads_of(theirs)))


def test_a_compiled_call_counts_a_tied_weight_once_and_checks_its_input():
    clip = torch.compile(bridge.clip_grad_norm_, fullgraph=True, backend="aot_eager")
    assert clip(holding([3, 4]) * 2, 1.0) == 5
    with pytest.raises(RuntimeError, match="non-finite"):
        clip(holding([math.nan, 1]), 1.0, error_if_nonfinite=True)
    with pytest.raises(ValueError, match="max_norm"):
        clip(holding([3, 4]), -1.0)


@pytest.mark.parametrize("mode", ["real", "fake"])
def test_a_traced_graph_clips_or_is_refused(mode):
    def clipped(grad, clip=lambda params: bridge.clip_grad_norm_(params, 1.0)):
        clip(holding(grad))
        return grad

    graph = make_fx(lambda grad: clipped(grad), tracing_mode=mode)(torch.zeros(2))
    assert_close(graph(torch.tensor([3.0, 4.0])), [0.6, 0.8])
    clipper = bridge.Clipper(holding([1]), funclip.zclip())
    with pytest.raises(RuntimeError, match="can't be traced"):
        make_fx(lambda _: clipper(), tracing_mode=mode)(torch.zeros(2))


def test_norms_of_examples_under_vmap_and_grad():
    weight, shared, batch = torch.randn(3), torch.randn(2), torch.randn(4, 5, 3)

    def norm(x):
        grad = torch.func.grad(lambda w: (w @ x).square())(weight)
        return bridge.get_total_norm([grad, shared])

    expected = [[true_norm([2 * (weight @ x) * x, shared]) for x in xs] for xs in batch]
    assert_close(torch.func.vmap(torch.func.vmap(norm))(batch), expected, rtol=1e-5)
    slope = torch.func.grad(lambda w: w.sum() / bridge.get_total_norm(w))(weight)
    assert_close(slope, [1 / true_norm(weight)] * 3)  # as in torch, the norm is a constant


def test_a_plain_subclass_is_clipped_in_place(device):
    class Tagged(torch.Tensor):
        pass

    grad = torch.tensor([3.0, 4.0], device=device).as_subclass(Tagged)
    assert_close([bridge.clip_grad_norm_(holding(grad), 1.0), grad], [5, 0.6, 0.8])
    assert_close(bridge.get_total_norm(torch.nn.Parameter(torch.tensor([3.0, 4.0]))), 5)


def test_torchs_default_device_and_dtype_do_not_matter():
    params = holding([3, 4], torch.ones(0).half())
    with torch.device("meta"):
        norm = bridge.Clipper(params, funclip.clip_by_leaf_norm(1.0, norm_type=9))()
    assert_close([norm, true_norm(params[0].grad, 9)], [true_norm([3.0, 4.0], 9), 1])


SETTINGS = {
    "mesh": lambda: jax.set_mesh(jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Explicit,))),
    "transfer guard": lambda: jax.transfer_guard("disallow_explicit"),
    "debug_nans": lambda: jax.debug_nans(True),
    "debug_infs": lambda: jax.debug_infs(True),
    "x64": lambda: jax.enable_x64(True),
    "no jit": jax.disable_jit,
    "strict": lambda: jax.numpy_dtype_promotion("strict"),
}


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("general", [False, True])
def test_the_callers_jax_settings_change_nothing(setting, general, caplog):
    def run():
        params, found = holding([3, 4], torch.ones(2**16).bfloat16()), []
        tx = funclip.autoclip(track_leaves=True)
        optimizer = bridge.GradientClippingOptimizer(
            torch.optim.SGD(params),
            optax.chain(tx) if general else tx,
            max_consecutive_skips=9,
            log_every=1,
        )
        for value in (3, math.nan, math.inf):
            params[0].grad[0] = value
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
            found += [optimizer.metrics(), optimizer.leaf_norms()]
            found.append(bridge.get_total_norm(grads_of(params)))
        return found

    with SETTINGS[setting]():
        found = run()
    assert_close(found, run())
