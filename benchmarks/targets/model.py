"""A decoder with its layers stacked, sharded over eight devices as FSDP would shard it."""

from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.experimental.topologies import get_topology_desc
from jax.sharding import Mesh, NamedSharding, PartitionSpec

TARGETS = "H100", "TPU v5e"
LAYER_AXES = {"blocks": 0, "tokens": None, "head": None, "final": None}
_HEAD = 128  # the width of one


class Sizes(NamedTuple):
    """The defaults are those of LLaMA 7B."""

    layers: int = 32
    width: int = 4096
    hidden: int = 11008
    vocabulary: int = 32000
    tokens: int = 128  # in each of eight examples

    def params(self, dtype: Any) -> Any:
        n, d, f, v, _ = self
        blocks = dict.fromkeys(("query", "key", "value", "out"), (n, d, d))
        blocks |= {"gate": (n, d, f), "up": (n, d, f), "down": (n, f, d)}
        gains = {"gain_1": (n, d), "gain_2": (n, d)}
        shapes = {"tokens": (v, d), "blocks": blocks | gains, "final": (d,), "head": (d, v)}
        return jax.tree.map(
            lambda shape: jax.ShapeDtypeStruct(shape, dtype),
            shapes,
            is_leaf=lambda x: isinstance(x, tuple),
        )

    def sharded(self, tree: Any, mesh: Mesh) -> Any:
        """Matrices are split by rows. Gains and scalars are replicated."""

        def place(x: Any) -> jax.ShapeDtypeStruct:
            is_matrix = x.ndim > 1 and x.shape[-2] >= self.width
            spec = PartitionSpec(*[None] * (x.ndim - 2), "data") if is_matrix else PartitionSpec()
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec))

        return jax.tree.map(place, tree)

    def batch(self, mesh: Mesh) -> jax.ShapeDtypeStruct:
        by_example = NamedSharding(mesh, PartitionSpec("data"))
        return jax.ShapeDtypeStruct((mesh.size, self.tokens + 1), jnp.int32, sharding=by_example)


@cache
def mesh_of(target: str) -> Mesh:
    if target == "H100":
        figures = Path(__file__).with_name("h100.txtpb").read_text()
        topology = get_topology_desc(platform="cuda", topology="1x1x8", target_config=figures)
    else:
        topology = get_topology_desc("v5e:2x4", "tpu")
    return Mesh(np.array(topology.devices), ("data",))


def loss(params: Any, ids: Array) -> Array:
    """Of one example."""
    x, _ = jax.lax.scan(jax.checkpoint(_block), params["tokens"][ids[:-1]], params["blocks"])
    logits = (_normalized(x, params["final"]) @ params["head"]).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, ids[1:]).mean()


def _block(x: Array, weights: dict[str, Array]) -> tuple[Array, None]:
    h = _normalized(x, weights["gain_1"])
    q, k, v = ((h @ weights[name]).reshape(len(x), -1, _HEAD) for name in ("query", "key", "value"))
    x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ weights["out"]
    h = _normalized(x, weights["gain_2"])
    return x + (jax.nn.silu(h @ weights["gate"]) * (h @ weights["up"])) @ weights["down"], None


def _normalized(x: Array, gain: Array) -> Array:
    x = jax.lax.with_sharding_constraint(x, PartitionSpec())  # only the batch is split
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6) * gain
