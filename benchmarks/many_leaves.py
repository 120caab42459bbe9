"""The time to trace and compile a transformation, as the leaves grow in number."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from harness import Shapes, in_turn, small_tensors
from tables import Row, versus

import funclip

FOUR_SHAPES: Shapes = [(256, 256), (256,), (256, 1024), (1024,)]


def compile_time(device: str) -> Iterator[Row]:
    """Tracing and compiling the clip alone, or a guard around SGD, against optax's."""
    place, sgd = jax.sharding.SingleDeviceSharding(jax.devices(device)[0]), optax.sgd(0.1)
    clips = funclip.clip_by_global_norm(1.0), optax.clip_by_global_norm(1.0)
    guards = funclip.guard(clips[0], sgd), optax.apply_if_finite(optax.chain(clips[1], sgd), 100)
    cases = [
        ("Clip, 400 leaves of 4 shapes", clips, FOUR_SHAPES * 100, 7),
        ("Clip, 4,000", clips, FOUR_SHAPES * 1000, 1),
        ("Guard, 400", guards, FOUR_SHAPES * 100, 7),
        ("Guard, 4,000", guards, FOUR_SHAPES * 1000, 1),
        ("Clip, 1,000 small leaves of 531 shapes", clips, small_tensors(), 1),
    ]
    for work, (ours, peer), shapes, rounds in cases:
        tree = [jax.ShapeDtypeStruct(shape, jnp.float32, sharding=place) for shape in shapes]
        both = {"ours": partial(_compile, ours, tree), "peer": partial(_compile, peer, tree)}
        times = in_turn(both, rounds=rounds, prepare=jax.clear_caches, warmups=0)
        yield versus(work, times["ours"], times["peer"])


def _compile(transformation: optax.GradientTransformation, tree: Any) -> None:
    jax.jit(transformation.update).lower(tree, jax.eval_shape(transformation.init, tree)).compile()
