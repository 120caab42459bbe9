"""What XLA makes of a step for eight H100s or TPUs. Run by `benchmarks/targets/run.sh`."""

import importlib.util
import math

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import PartitionSpec
from targets import steps
from targets.model import TARGETS, Sizes

import funclip

SMALL = Sizes(layers=16, width=4096, hidden=4096, vocabulary=4096, tokens=16)
SHARD = sum(math.prod(x.shape) for x in jax.tree.leaves(SMALL.params("float32"))) // 8


jax.config.update("jax_enable_compilation_cache", False)  # nothing loads without its device


@pytest.fixture(params=TARGETS)
def target(request):
    if request.param != "H100" and not importlib.util.find_spec("libtpu"):
        pytest.skip("compiling for a TPU needs libtpu")
    return request.param


def faults(optimizer, target, dtype="float32"):
    program = steps.compile_step(optimizer, target, dtype, SMALL)
    found = {
        "all-reduces": program.all_reduces > 1,
        "gathers": program.gathers,
        "reads": program.reads > 2,  # one to measure, and one to step
        "copy": program.scratch > SHARD * jnp.dtype(dtype).itemsize // 10,
        "host": program.host_calls or program.branches,
    }
    assert program.reads, "the gradients were not found in the program"
    return {name for name, is_there in found.items() if is_there}


# The dtype matters to measuring and multiplying, which the other steps share with these.
IN_HALF = "clip_by_global_norm", "clip_by_value", "adaptive_grad_clip", "guard"
CASES = [(x, "float32") for x in steps.OPTIMIZERS]
CASES += [(x, "bfloat16") for x in IN_HALF]


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_one_read_one_all_reduce_and_no_copy(target, name, dtype):
    assert not faults(steps.OPTIMIZERS[name][0], target, dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_h100_takes_no_more_kernels_or_bytes_than_for_optax(dtype):
    pair = steps.OPTIMIZERS["clip_by_global_norm"]
    ours, peer = (steps.compile_step(x, "H100", dtype, SMALL) for x in pair)
    assert ours.kernels <= peer.kernels
    assert ours.moved <= 1.0001 * peer.moved  # our partial sums are float64


def test_clipped_grad_gathers_no_gradient_and_holds_none_for_each_example(target):
    ours, peer = (
        steps.compile_step(steps.ADAMW, target, "bfloat16", SMALL, grad)
        for grad in (steps.clipped_grad, steps.optax_clipped_grad)
    )
    stacked = [x.shape for x in SMALL.params("float32")["blocks"].values() if x.ndim == 3]
    shapes = {",".join(map(str, shape)) + "]" for shape in stacked}
    assert ours.gathers  # of weights and activations
    assert not [x for x in ours.gathers if any(shape in x for shape in shapes)]
    assert ours.scratch < peer.scratch
    assert not ours.host_calls


def changing(change):
    return optax.stateless(lambda grads, params: {**grads, "head": change(grads["head"])})


def gathered(x):
    return jax.lax.with_sharding_constraint(x, PartitionSpec())


def test_each_fault_is_found(target):
    """The checks can fail."""
    twice = changing(lambda x: x / jnp.square(x - x.max()).sum())
    assert faults(twice, target) >= {"all-reduces", "reads"}
    assert faults(changing(lambda x: gathered(x).T * x), target) >= {"gathers"}
    halved = changing(lambda x: jax.lax.while_loop(lambda x: x.max() > 1, lambda x: x / 2, x))
    assert faults(halved, target) >= {"host"}
    stored = optax.stateless(lambda grads, _: jax.tree.map(lambda x: jnp.sort(x, -1), grads))
    assert "copy" in faults(optax.chain(stored, optax.scale_by_rms()), target)


@pytest.mark.parametrize("target", ["TPU v5e"], indirect=True)  # JAX refuses it for an absent GPU
def test_logging_is_found(target):
    clipper = funclip.clip_by_global_norm(1.0)

    def update(grads, state, params):
        updates, state = clipper.update(grads, state)
        funclip.log_grad_norm(state, every=1)
        return updates, state

    logged = optax.GradientTransformation(clipper.init, update)
    assert steps.compile_step(logged, target, "float32", SMALL).host_calls
