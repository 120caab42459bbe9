"""Each lean on another library's insides. When one of these fails, that library has moved."""

import inspect
import os
import subprocess
import sys
from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch
from peers import need
from tensors import holding
from torch._subclasses import FakeTensorMode

from funclip import bridge
from funclip.bridge._compat import torch_amp, torch_autograd, torch_optim, torch_tensors, torchrec


def test_the_multi_tensor_kernels():
    tensors = [torch.tensor([3.0, 4.0]).half(), torch.tensor([6e4]).half()]
    norms = torch_tensors.foreach_norm(tensors, 2, dtype=torch.float64)
    assert [(x.item(), x.dtype) for x in norms] == [(5, torch.float64), (6e4, torch.float64)]
    assert torch_tensors.flatten_together([torch.eye(2), torch.ones(())]).tolist() == [
        1,
        0,
        0,
        1,
        1,
    ]
    torch_tensors.foreach_mul_(tensors, [2.0, 1.0])
    torch_tensors.foreach_mul_float16_(tensors, torch.tensor([2.0**-26]))  # too small for float16
    assert tensors[1].item() == 6e4 * 2.0**-26


def test_a_sparse_tensor_s_values_are_its_own():
    with torch.sparse.check_sparse_tensor_invariants():
        sparse = torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (2,))
    torch_tensors.uncoalesced_values(sparse).mul_(2)
    assert sparse.to_dense().tolist() == [6, 0]


def test_tracing_shows():
    assert not torch_tensors.is_traced()
    with FakeTensorMode():
        assert torch_tensors.is_traced()
        assert not torch_tensors.has_values(torch.ones(1))
    assert torch.vmap(lambda x: x + torch_tensors.is_traced())(torch.zeros(1)) == 1


def test_what_a_scaler_knows():
    class Spy(torch.optim.SGD, torch_amp.UnscalesItself):
        def step(self):
            return torch_amp.current_scaling(self, [])

    scaler, spy = torch.amp.GradScaler("cpu", 8.0), Spy(holding([16.0]))
    scaler.scale(torch.ones(()))
    assert tuple(scaler.step(spy)) == (8, 0)
    scaler.update()
    assert not torch_amp.is_unscaled(scaler, spy)
    scaler.unscale_(spy)
    assert torch_amp.is_unscaled(scaler, spy)


def test_a_scheduler_s_patch_is_seen_through():
    class Plain(torch.optim.SGD):
        def step(self):
            super().step()

    inner = Plain(params := holding([4.0]), 1.0)
    torch.optim.lr_scheduler.StepLR(inner, 5)
    assert torch_optim.StepMethod(inner).ignores_closure
    assert bridge.GradientClippingOptimizer(inner, "norm", 0.5).step(lambda: 7) == 7
    assert params[0].item() == pytest.approx(0.5)


def test_torch_keeps_hooks_where_we_look():
    optimizer = torch.optim.SGD(holding([1.0]))
    optimizer.register_state_dict_post_hook(lambda _, saved: {"seen": saved})
    assert torch_optim.run_hooks(optimizer, "state_dict_post", {}) == {"seen": {}}
    with optimizer.register_step_pre_hook(print):
        assert torch_optim.has_step_pre_hooks(optimizer)
    assert not torch_optim.has_step_pre_hooks(optimizer)


@pytest.mark.usefixtures("torchrec")
def test_torchrec_s_containers_are_opened():
    optim = need("torchrec.optim")
    keyed = optim.KeyedOptimizerWrapper({"w": holding([1.0])[0]}, torch.optim.SGD)
    assert list(torchrec.keyed_parts(optim.CombinedOptimizer([keyed]))) == [keyed]


def test_the_trainer_has_the_methods_that_we_patch():
    transformers, compat = need("transformers"), need("funclip.bridge._compat.trainers")
    assert f"self.{compat.GRAD_NORM}(" in inspect.getsource(transformers.Trainer)
    assert "self.state.save_to_json(" in inspect.getsource(transformers.Trainer)


def test_lightning_clips_last_in_the_method_that_we_patch():
    compat = need("funclip.bridge._compat.trainers")
    method = getattr(need("lightning.pytorch").plugins.Precision, compat.AFTER_CLOSURE)
    before, _ = inspect.getsource(method).split("self._clip_gradients(")
    assert before.count('"on_before_optimizer_step"') == 2
    owner = SimpleNamespace(method=abs)
    for _ in range(2):
        compat.patch(owner, "method", lambda original, x: original(x) + 1)
    assert (owner.method(-1), deepcopy(owner).method(-1)) == (2, 1)
    compat.unpatch(owner)
    assert owner.method is abs


def test_a_step_that_zero_calls_is_refused():
    """Its module's name is from DeepSpeed's source. DeepSpeed itself has not been run."""
    optimizer = bridge.stabilize(torch.optim.SGD(params := holding([1.0])))
    caller = {"__name__": "deepspeed.runtime.zero.stage_1_and_2", "optimizer": optimizer}
    with pytest.raises(RuntimeError, match="DeepSpeed"):
        exec("optimizer.step()", caller)
    assert params[0].item() == 1


RANK_WITH_GPUS = """
import logging, torch
from funclip import bridge
from jax._src import hardware_utils, xla_bridge
from jaxlib import xla_client

torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 4
hardware_utils.has_visible_nvidia_gpu = lambda: True
logging.basicConfig()
assert not xla_bridge.backends_are_initialized()
suggest, options = xla_bridge._suggest_missing_backends, []

def as_jax_starts():
    options.append(xla_bridge._options_from_jax_configs("cuda"))
    suggest()

xla_bridge._suggest_missing_backends = as_jax_starts
bridge.stabilize(torch.optim.SGD(torch.nn.Linear(1, 1).parameters()))
assert options[0]["visible_devices"] == [3], options
assert xla_client.generate_pjrt_gpu_plugin_options()["preallocate"] is False
logging.warning("started")
suggest()
"""


@pytest.mark.skipif(torch.cuda.is_available(), reason="it plays a machine with GPUs")
def test_a_rank_starts_jax_quietly_on_its_own_gpu_and_leaves_it_the_memory():
    environment = {k: x for k, x in os.environ.items() if "PREALLOCATE" not in k}
    environment |= {"LOCAL_RANK": "3", "JAX_PLATFORMS": ""}
    command = sys.executable, "-c", RANK_WITH_GPUS
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    through_us, by_itself = result.stderr.split("started")
    assert ["Falling back" in x for x in (through_us, by_itself)] == [False, True]


def test_a_backward_pass_tells_its_id_and_its_node():
    seen, y = [], torch.ones(1, requires_grad=True).exp()
    y.register_hook(
        lambda _: seen.append((torch_autograd.backward_pass_id(), torch_autograd.current_node()))
    )
    for _ in range(2):
        y.backward(retain_graph=True)
    (first, node), (second, _) = seen
    assert (node, torch_autograd.backward_pass_id()) == (y.grad_fn, None)
    assert None is not first != second


def test_views_are_known_even_where_torch_does_not_mark_them():
    aten = torch.ops.aten
    operators = aten.t.default, aten.t_.default, aten._unsafe_view.default, aten.clone.default
    assert list(map(torch_autograd.only_views, operators)) == [True, True, True, False]


def test_torch_keeps_buffers_and_hooks_where_we_look():
    layer = torch.nn.BatchNorm1d(1, track_running_stats=False)
    layer.register_buffer("cache", torch.ones(1), persistent=False)
    assert torch_tensors.persistent_buffers(layer).keys() == {
        "running_mean",
        "running_var",
        "num_batches_tracked",
    }
    layer.weight.register_post_accumulate_grad_hook(print)
    assert [torch_optim.post_accumulate_hooks(p) for p in layer.parameters()] == [[print], []]
