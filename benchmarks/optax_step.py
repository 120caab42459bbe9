"""A jitted, donated AdamW step, with our clipper and with optax's."""

import math
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from harness import in_turn, transformer
from models import Task, gpt
from tables import Row, versus

import funclip

SHAPES = transformer(layers=6, vocabulary=16_000)  # 56 million values


class Step:
    def __init__(
        self,
        optimizer: optax.GradientTransformation,
        grads: Any,
        task: Task | None = None,
        **extra: Any,
    ) -> None:
        """With a `task`, the step computes its own gradients."""

        def step(params: Any, state: Any, grads: Any) -> Any:
            grads = grads if task is None else jax.grad(task.mean_loss)(params, task.batch)
            updates, state = optimizer.update(grads, state, params, **extra)
            return optax.apply_updates(params, updates), state

        self.grads, params = grads, jax.tree.map(jnp.copy, grads)
        self.carry = params, optimizer.init(params)
        jax.clear_caches()
        start = time.perf_counter()
        self.compiled = jax.jit(step, donate_argnums=(0, 1)).lower(*self.carry, grads).compile()
        self.compile_seconds = time.perf_counter() - start
        self.temporaries = temporaries(self.compiled, grads)

    def __call__(self) -> None:
        self.carry = jax.block_until_ready(self.compiled(*self.carry, self.grads))


def temporaries(program: Any, grads: Any) -> float:
    """A compiled program's scratch memory, as a share of the gradients' size."""
    size = sum(g.size * g.dtype.itemsize for g in jax.tree.leaves(grads))
    return program.memory_analysis().temp_size_in_bytes / size


def gradients(dtype: Any, device: str) -> list[jax.Array]:
    rng, place = np.random.default_rng(0), jax.devices(device)[0]
    values = (rng.standard_normal(math.prod(s), np.float32).reshape(s) for s in SHAPES)
    return [jax.device_put(x.astype(dtype), place) for x in values]


def guard(device: str) -> Iterator[Row]:
    """guard and stabilize against optax.apply_if_finite around a global clip."""
    grads, clipper = gradients(jnp.float32, device), optax.clip_by_global_norm(1.0)
    cases = {
        "AdamW": (optax.adamw(1e-3), grads),
        "Muon, one layer": (optax.contrib.muon(1e-3), grads[2:14]),
        "SGD": (optax.sgd(1e-3, 0.9), grads),
    }
    for work, (inner, tree) in cases.items():
        optimizers = {
            "guard": funclip.guard(funclip.clip_by_global_norm(1.0), inner),
            "stabilize": funclip.stabilize(inner),
            "optax": optax.apply_if_finite(optax.chain(clipper, inner), 100),
        }
        steps = {name: Step(optimizer, tree) for name, optimizer in optimizers.items()}
        times = in_turn(steps)
        cells = {k: f"{times[k]:.1f} ms, {x.temporaries:.0%}" for k, x in steps.items()}
        yield {"Optimizer": work} | cells


def pretraining(device: str) -> Iterator[Row]:
    """guard with tracked layers, three groups and robust skipping, against AdamW with no clip."""
    adamw, robust = optax.adamw(1e-3), funclip.spike_limit(robust=True)
    clippers = {
        "blocks": funclip.adagc(layer_axes=0),
        "tokens": funclip.clip_by_global_norm(1.0),
        "rest": funclip.autoclip(),
    }
    labels = {"blocks": "blocks", "tokens": "tokens", "positions": "rest", "final": "rest"}
    clipper = funclip.clip_by_group(clippers, labels, track_leaves=True)
    ours = funclip.guard(clipper, adamw, skip_above=robust, skip_loss_above=robust)

    def row(work: str, step: Step, plain: Step, rounds: int) -> Row:
        times = in_turn({"ours": step, "plain": plain}, rounds=rounds)
        assert not funclip.metrics(step.carry[1])["skipped_total"]
        return {
            "Work": work,
            "Ours, ms": f"{times['ours']:.1f}",
            "No clipping, ms": f"{times['plain']:.1f}",
            "Ratio": f"{times['ours'] / times['plain']:.2f}",
            "Temporaries (no clipping)": f"{step.temporaries:.0%} ({plain.temporaries:.0%})",
        }

    for dtype in (jnp.float32, jnp.bfloat16):
        flat = gradients(dtype, device)
        blocks = [jnp.stack(flat[i:-2:12]) for i in range(2, 14)]  # as a scanned model has them
        grads = {"tokens": flat[0], "positions": flat[1], "blocks": blocks, "final": flat[-2:]}
        work = f"The optimizer alone, {dtype.__name__}"
        yield row(work, Step(ours, grads, value=1.0), Step(adamw, grads), 41)
    with jax.default_device(jax.devices(device)[0]):
        task = gpt(scan=True)
    steps = Step(ours, task.params, task, value=1.0), Step(adamw, task.params, task)
    yield row("A whole training step, float32", *steps, 15)


def speed(device: str) -> Iterator[Row]:
    """Clip and AdamW in one jitted step, against the same with optax.clip_by_global_norm."""
    clippers = {
        "ours": funclip.clip_by_global_norm(1.0),
        "tracked": funclip.clip_by_global_norm(1.0, track_leaves=True),
        "optax": optax.clip_by_global_norm(1.0),
        "none": optax.identity(),
    }
    for dtype in (jnp.float32, jnp.bfloat16, jnp.float16):
        grads = gradients(dtype, device)
        steps = {
            k: Step(optax.chain(c, optax.adamw(1e-3, eps=1e-4)), grads) for k, c in clippers.items()
        }
        times, ours, peer = in_turn(steps), steps["ours"], steps["optax"]
        yield {
            **versus(dtype.__name__, times["ours"], times["optax"]),
            "Over no clipping": f"{times['ours'] / times['none'] - 1:+.0%}",
            "track_leaves": f"{times['tracked'] / times['ours'] - 1:+.0%}",
            "Temporaries (peer)": f"{ours.temporaries:.0%} ({peer.temporaries:.0%})",
            "Compile, s (peer)": f"{ours.compile_seconds:.1f} ({peer.compile_seconds:.1f})",
        }
