"""A model that funclip watches stays torch's own: to save, copy, script, compile and name."""

import copy
import gc
import pickle
import subprocess
import sys

import optax
import pytest
import torch
from oracles import assert_close
from tensors import batch
from torch import nn

import funclip
from funclip import bridge
from funclip.bridge._compat import torch_autograd, torch_modules


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.LayerNorm(4), nn.Linear(4, 1))


def watched(model, steps=1, **options):
    optimizer = bridge.stabilize(torch.optim.SGD(model.parameters()), model=model, **options)
    for step in range(steps):
        model(batch(step)).sum().backward()
        optimizer.step()
    return optimizer


def test_a_saved_model_loads_without_funclip(tmp_path):
    models = [network() for _ in range(4)]
    optimizers = [watched(x, n % 2, track_examples=n > 1) for n, x in enumerate(models)]
    torch.save(models, tmp_path / "models.pt")
    program = (
        "import sys, torch; sys.modules['funclip'] = None\n"
        "for model in torch.load('models.pt', weights_only=False): model(torch.randn(3, 6))"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert len(optimizers[3].suspects(100)) == len(batch(0))


def scripted(model):
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    return torch.jit.script(model)


FORMS = {
    "copy": copy.deepcopy,
    "script": scripted,
    "fx": torch.fx.symbolic_trace,
    "export": lambda model: torch.export.export(model, (batch(0),)).module(),
    "strict export": lambda model: torch.export.export(model, (batch(0),), strict=True).module(),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("track_examples", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_other_forms_of_the_model(form, track_examples):
    optimizer = watched(model := network(), track_examples=track_examples)
    other = FORMS[form](model.eval())
    assert_close(other(batch(1)), model(batch(1)), 1e-6)
    model.train()(batch(2)).sum().backward()
    optimizer.step()
    assert model[1].num_batches_tracked == 2


@pytest.mark.parametrize(
    "pickled",
    [
        b"cfunclip.bridge._engine.buffers\n_OnLoad\n(tR.",
        b"cfunclip.bridge._step.buffers\n_OnLoad\n(tR.",
        b"cfunclip.bridge._suspects.hooks\n_Hook\n(NtR.",
    ],
)
def test_the_hooks_in_a_model_that_a_release_pickled_still_open(pickled):
    hook, model = pickle.loads(pickled), network()
    model.register_load_state_dict_post_hook(hook)
    model.register_forward_pre_hook(hook, with_kwargs=True)
    model.register_forward_hook(hook)
    model = pickle.loads(pickle.dumps(model))
    model.load_state_dict(network().state_dict())
    assert_close(model(batch(0)), network()(batch(0)), 0)


def test_compiled_models_keep_one_graph_each_and_share_no_limit_on_recompiles():
    optimizer, graphs = watched(network()), []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    for n in range(10):  # more than dynamo compiles of one function
        scope = {}
        exec(f"def forward(self, x): return self.net(x) + {n}", scope)
        model = type("Model", (nn.Module,), {"forward": scope["forward"]})()
        model.net = network()
        watched(torch.compile(model, backend=backend, fullgraph=True), steps=3)
    assert (len(graphs), optimizer.metrics()["skipped"]) == (10, 0)


class Recorder(torch_modules.Watcher):
    def __init__(self):
        self.seen = []

    def before(self, call):
        self.seen.append((call.module, call.kwargs, call.is_compiled))

    def after(self, call, output):
        self.seen.append(output is not None)

    def overwritten(self, module):
        self.seen.append(module)


def test_torch_goes_through_the_methods_that_we_wrap():
    layer, recorder = nn.BatchNorm1d(6), Recorder()
    stop = torch_modules.watch([layer], recorder)
    x = batch(0)
    nn.BatchNorm1d(6)(x)
    layer(input=x)
    with pytest.raises(ValueError, match="expected 2D"):
        layer(x[0])
    layer.reset_running_stats()
    nn.Sequential(layer).load_state_dict({}, strict=False)
    torch.compile(layer, backend="eager")(x)
    stop()
    layer(x)
    calls = [(layer, {"input": x}, False), True, (layer, {}, False), False]
    assert recorder.seen == [*calls, layer, layer, (layer, {}, True), True]


def test_torch_s_methods_are_its_own_again_once_nothing_is_watched(monkeypatch):
    gc.collect()
    with monkeypatch.context() as patch:
        patch.setattr(torch_modules, "_WATCHERS", {})  # another test's optimizer may be alive
        patch.setattr(nn.Module, "__call__", nn.Module._wrapped_call_impl)
        unwatched = watched(nn.Linear(6, 1))
        assert nn.Module.__call__ is nn.Module._wrapped_call_impl
        optimizer = watched(network(), track_examples=True)
        assert nn.Module.__call__ is not nn.Module._wrapped_call_impl
        del optimizer, unwatched
        gc.collect()
        assert nn.Module.__call__ is nn.Module._wrapped_call_impl


def test_torch_counts_writes_and_numbers_nodes_as_we_expect():
    layer = nn.BatchNorm1d(6)
    before = [torch_modules.version(x) for x in layer.buffers()]
    y = layer(batch(0)).sum()
    after = [torch_modules.version(x) for x in layer.buffers()]
    assert after[0] - before[0] <= after[2] - before[2] == 1
    seen = [torch_autograd.last_node_number()]
    y.register_hook(lambda _: seen.append(torch_autograd.current_node_number()))
    y.backward()
    assert seen[0] == seen[1]


@pytest.mark.parametrize("part", ["whole", "one layer"])
@pytest.mark.parametrize("given", ["model", "named optimizer", "Clipper", "named Clipper"])
def test_a_compiled_model_has_its_own_names(given, part):
    names = list(dict((model := network()).named_parameters()))
    if part == "whole":
        model = torch.compile(model, backend="eager")
    else:
        model[0] = torch.compile(model[0], backend="eager")
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    clipping = funclip.clip_by_global_norm(1.0, track_leaves=True)
    if given.endswith("Clipper"):
        (
            ours := bridge.Clipper(
                model if given == "Clipper" else model.named_parameters(), clipping
            )
        )()
    else:
        parameters = (
            list(model.parameters())[::-1] if given == "model" else model.named_parameters()
        )
        options = {"model": model if given == "model" else None, "incidents": True}
        ours = bridge.GradientClippingOptimizer(torch.optim.SGD(parameters), clipping, **options)
        ours.step()
        assert list(ours.history().leaf_columns()) == names
    assert set(ours.leaf_norms()) == set(names)


def test_a_state_that_has_a_compiled_model_s_names_still_loads():
    first, second = (bridge.Clipper(network(), optax.trace(0.5)) for _ in range(2))
    for parameter in first._engine.parameters():
        parameter.grad = torch.ones_like(parameter)
    first()
    saved = first.state_dict()
    released = {k.replace("trace/", "trace/_orig_mod."): x for k, x in saved["state"].items()}
    assert released.keys() != saved["state"].keys()
    second.load_state_dict(saved | {"state": released})
    assert_close(second.state_dict(), saved, 0)
