"""Per-example clipping, as a multiple of the plain gradient's cost."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import models
import optax
from harness import in_turn
from models import Task
from tables import Row

import funclip


def ours(task: Task) -> Callable[..., Any]:
    return funclip.clipped_grad(task.loss, 1.0)


def ours_without_noise_scale(task: Task) -> Callable[..., Any]:
    def run(params: Any, batch: Any) -> Any:
        grads, report = ours(task)(params, batch)
        return grads, report.grad_norms, report.losses

    return run


def by_vmap(task: Task) -> Callable[..., Any]:
    def run(params: Any, batch: Any) -> Any:
        each = jax.vmap(jax.grad(task.loss), (None, 0))(params, batch)
        factors = jnp.minimum(1, 1 / jax.vmap(optax.tree.norm)(each)) / len(batch)
        return jax.tree.map(lambda x: jnp.tensordot(factors, x, 1), each)

    return run


def by_jax_privacy(task: Task) -> Callable[..., Any]:
    import jax_privacy

    clipped = jax_privacy.clipped_grad(task.loss, l2_clip_norm=1.0, keep_batch_dim=False)
    return lambda params, batch: clipped(params, batch)


def ratios(task: Task, ways: Mapping[str, Callable[[Task], Any]], device: str, rounds: int) -> Row:
    """Each way's time and scratch memory, over those of the plain gradient."""
    inputs = jax.device_put((task.params, task.batch), jax.devices(device)[0])
    functions = {"Plain": jax.grad(task.mean_loss)} | {name: f(task) for name, f in ways.items()}
    programs = {name: jax.jit(f).lower(*inputs).compile() for name, f in functions.items()}
    runs = {
        name: partial(lambda p: jax.block_until_ready(p(*inputs)), p)
        for name, p in programs.items()
    }
    times = in_turn(runs, rounds=rounds)
    sizes = {name: p.memory_analysis().temp_size_in_bytes for name, p in programs.items()}  # type: ignore[union-attr]
    return {"Plain": f"{times['Plain']:.0f} ms, {sizes['Plain'] / 1e6:.0f} MB"} | {
        name: f"{times[name] / times['Plain']:.2f}, {sizes[name] / sizes['Plain']:.2f}"
        for name in ways
    }


def speed(device: str) -> Iterator[Row]:
    """clipped_grad and its JAX peers: time and scratch memory, over the plain gradient's."""
    tasks = {"MLP": models.mlp(), "GPT": models.gpt(), "GPT under scan": models.gpt(scan=True)}
    near = {"Ours": ours, "Without the noise scale": ours_without_noise_scale}
    peers = {"vmap(grad)": by_vmap, "jax_privacy": by_jax_privacy}
    for name, task in tasks.items():
        # In turns of their own, since their gigabytes would empty the caches for whoever is next.
        theirs = ratios(task, peers, device, rounds=3)
        row = ratios(task, near, device, rounds=101 if name == "MLP" else 11)
        yield {"Model": name} | row | {way: theirs[way] for way in peers}


def growth(device: str) -> Iterator[Row]:
    """clipped_grad at ten times the batch, and on longer sequences."""
    tasks = {
        "MLP, batch 1,280": partial(models.mlp, 1280),
        "GPT, batch 160": partial(models.gpt, 160),
    }
    tasks |= {
        f"GPT, {n} x {1024 // n} tokens": partial(models.gpt, n, 1024 // n) for n in (64, 8, 2)
    }
    for name, make in tasks.items():
        task = make()
        dense = funclip.clipped_grad(task.loss, 1.0).dense_leaves(task.params, task.batch)
        row = ratios(task, {"Ours": ours}, device, rounds=3 if "160" in name else 7)
        leaves = len(jax.tree.leaves(task.params))
        yield {"Model": name} | row | {"Dense leaves": f"{len(dense)} of {leaves}"}
