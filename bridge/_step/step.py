"""The one path of every call. The decision is the core's: this brings it the norms, and obeys."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch import Tensor

from funclip._base.order import Order
from funclip._base.parts import Norms, OneGroup
from funclip._steps.combine import summarize
from funclip._steps.decide import Clipping, decide
from funclip._steps.limits import Factor, TrustedRule
from funclip._steps.policy import Policy, State
from funclip._transforms.clipper import Recipe
from funclip.bridge._grads.gradients import Gradients
from funclip.bridge._step.report import blame
from funclip.bridge._xla.calls import Vector, call_on_vectors

TORCH_EPS = 1e-6  # what torch adds to the norm before it divides


class Verdict(NamedTuple):
    """The head of the vector that comes back from XLA. The limits and the factor follow it."""

    grad_norm: Any
    sharded_grad_norm: Any
    replicated_grad_norm: Any
    clip_scale: Any
    skipped: Any
    bad_limit: Any


class Step:
    """Call `measure`, `decide` and `apply_` in that order. Only the last changes a gradient."""

    def __init__(self, decider: "Decider", gradients: Gradients) -> None:
        if gradients.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "A CUDA graph can't capture funclip's decision, which runs in XLA: replays would "
                "not clip. Capture the forward and backward passes, and clip outside the graph."
            )
        self.decider, self.gradients, self.order = decider, gradients, decider.policy.order

    def measure(self, by_leaf: bool = False, scale: Tensor | None = None) -> None:
        """Gradients that are spread over ranks combine their norms here too."""
        self.norms = self.gradients.norms(self.order, by_leaf, scale=scale)

    def decide(self, state: State | None, **given: Vector | None) -> None:
        vectors = {"norms": self.norms} | {k: x for k, x in given.items() if x is not None}
        answer, self.state = call_on_vectors(
            self.decider.program, vectors, state, self.gradients.device, self.gradients.float64
        )
        head, limits = len(Verdict._fields), 1 + len(self.decider.groups)
        self.head, self.limits = answer[:head], answer[head : head + limits]
        self.factor = answer[head + limits :].reshape(2, -1)

    def apply_(self, foreach: bool | None = None) -> None:
        self.gradients.scale_(self.factor, foreach)

    @property
    def is_on_host(self) -> bool:
        return isinstance(self.head, np.ndarray)

    @property
    def is_read(self) -> bool:
        return self.is_on_host or "verdict" in vars(self)

    @property
    def skipped(self) -> Any:
        """A bool, or a tensor if the host hasn't read it."""
        return (self.verdict if self.is_read else Verdict(*self.head)).skipped == 1

    @cached_property
    def verdict(self) -> Verdict:
        """As plain numbers. Unless the answer `is_on_host`, this waits for the device."""
        return Verdict(*self.head.tolist())

    def norm(self) -> Tensor:
        if isinstance(self.head, Tensor):
            return self.head[0].clone()
        gradients = self.gradients
        device = gradients.norms_device if gradients.float64 else gradients.device
        return torch.scalar_tensor(self.verdict.grad_norm, dtype=gradients.dtype, device=device)

    def check_finite(self, names: Sequence[str] | None = None) -> None:
        if not math.isfinite(self.verdict.grad_norm):
            raise RuntimeError(
                f"The total norm of order {self.order.p} for gradients from `parameters` is "
                f"non-finite, so it cannot be clipped. {blame(self.gradients, self.order, names)} "
                "To clip anyway, set `error_if_nonfinite=False`."
            )


class Decider:
    """The core's `decide`, compiled for one recipe.

    Args:
        labels: the group of each part of every pipeline stage. Those of this stage are `mine`.
    """

    def __init__(
        self, recipe: Recipe, labels: Sequence[str | None] = (), mine: slice = slice(None)
    ) -> None:
        self.recipe, self.policy, self.mine = recipe, recipe.policy, mine
        self.groups = {g: [i for i, x in enumerate(labels) if x == g] for g in self.policy.groups}
        self.program = jax.jit(self._decide)

    def _decide(self, given: dict[str, Array], state: State | None) -> tuple[Array, State | None]:
        dtype = given["norms"].dtype
        norms = as_norms(given["norms"], self.policy.order, self.groups)
        if "aside" in given:
            norms = norms.with_aside(jnp.isfinite(given["aside"]).all())
        old = state or State(self.recipe.init_parts([], [], dtype))
        extra = {name: given[name].reshape(()) for name in given.keys() & {"limit", "value"}}
        decision, new = decide(
            self.policy,
            norms,
            old._replace(loss_scale=given.get("scale")),
            extra,
            overflowed=given["found_inf"].any() if "found_inf" in given else None,
            already_unscaled=True,
        )
        clipping, *flags = decision
        head = Verdict(
            norms.total, norms.sharded, norms.replicated, new.clip_state.clip_scale, *flags
        )
        limits = [x.limit.max() for x in (clipping, *clipping.groups.values())]
        factor = [x[self.mine] if x.ndim else x for x in self._factor(clipping)]
        answer = jnp.concatenate([x.astype(dtype).ravel() for x in (*head, *limits, *factor)])
        return answer, state and new._replace(loss_scale=None)

    def _factor(self, clipping: Clipping) -> Factor:
        """For all parts, or for each."""
        if not self.groups:
            return clipping.factor
        rows = jnp.ones((2, max(1, sum(map(len, self.groups.values())))), clipping.limit.dtype)
        for label, parts in self.groups.items():
            if parts:
                theirs = jnp.stack(clipping.groups[label].factor).reshape(2, -1)
                rows = rows.at[:, np.array(parts)].set(theirs)
        return Factor(*rows)


def as_norms(table: Array, order: Order, groups: Mapping[str, Sequence[int]] = {}) -> Norms:
    """From what `Gradients.norms` gives."""
    if table.shape == (1, 1) and not groups:  # the usual call, where each of XLA's kernels counts
        norm = jnp.where(table[0] < 0, 0, table[0])
        return Norms(norm[0], norm, jnp.zeros_like(norm[0]), norm[0])
    is_sharded = table[1] == 1 if len(table) > 1 else np.zeros(table.shape[1], bool)
    return summarize(table[0], is_sharded, order, groups)


@torch.no_grad()
def total_norm(gradients: Gradients, order: Order) -> Tensor:
    if gradients.shape_only is not None:
        return gradients.shape_only
    step = Step(stateless_decider(order), gradients)
    step.measure()
    step.decide(None)
    return step.norm()


@lru_cache(maxsize=8)
def stateless_decider(order: Order) -> Decider:
    """For the drop-ins. The limit is an argument, so that a new one compiles nothing."""
    given = TrustedRule(lambda _: (), lambda norm, state, params, limit=math.inf: (limit, state))
    return Decider(Recipe(Policy(OneGroup(), given, order, TORCH_EPS)))
