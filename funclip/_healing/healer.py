"""Healing for a JAX loop."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from funclip._base.checks import check_size
from funclip._base.states import AnyGuardState, HealedState, states_of
from funclip._base.trees import PyTree, is_float
from funclip._healing.policy import Healing, held_metrics
from funclip._transforms.update_if import update_if


class Healer:
    """Calls a training step, and when the loss rises finds the cause and acts on it.

    Args:
        step: `step(weights, opt_state, *args)` returns the new weights, the new state, the loss,
            and whatever else. It may be jitted, sharded and donate. `weights` is a tree of all that
            trains, with any running statistics. Its optimizer must come from `Healer.wrap`.
        accumulate: as for `stabilize`: so many calls make one step.

    Notes:
        - Each call waits for the loss of the one before, and in a trial for its own.
        - It holds two copies of `weights` in host memory, and a third in a trial.
        - If healing gives up, the RuntimeError has the good weights as its `weights`.
        - Steps count from `first_step`. Don't use it for reinforcement learning.

    Examples:
        >>> optimizer = funclip.stabilize(funclip.Healer.wrap(optax.sgd(0.1)))
        >>> def step(weights, state, target):
        ...     loss, grads = jax.value_and_grad(lambda w: (w - target) ** 2)(weights)
        ...     updates, state = optimizer.update(grads, state)
        ...     return weights + updates, state, loss
        >>> healer, weights = funclip.Healer(jax.jit(step)), jnp.zeros(())
        >>> weights, state, loss = healer(weights, optimizer.init(weights), 1.0)
        >>> healer.metrics()
        {'rate_factor': 1.0}
    """

    def __init__(
        self, step: Callable[..., tuple[Any, ...]], *, accumulate: int = 1, first_step: int = 1
    ) -> None:
        check_size("accumulate", accumulate, 1)
        self._step = step
        self._accumulate = accumulate
        self._number = first_step  # of the step that is under way
        self._weights = _Weights()
        self._healing: Healing | None = None
        self._losses: list[Any] = []  # of this step's calls
        self._unread: list[Any] = []  # of the step before
        self._present: PyTree = None  # in a trial
        self._metrics: dict[str, float] = {}

    @staticmethod
    def wrap(optimizer: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
        """The same optimizer, whose steps a Healer can shorten or hold. Put `stabilize` around it.

        The factor is in its state, and so in your checkpoints.
        """
        inner = optax.with_extra_args_support(optimizer)

        def init(params: PyTree) -> HealedState:
            _check_keeps_no_weights(inner, params)
            return HealedState(jnp.ones((), jnp.float32), inner.init(params))

        def update(
            updates: PyTree, state: HealedState, params: PyTree = None, **extra: Any
        ) -> tuple[PyTree, HealedState]:
            def shorten(x: Any) -> Any:
                return jnp.where(is_taken, x * state.rate_factor.astype(x.dtype), 0)

            is_taken = state.rate_factor > 0
            step = partial(inner.update, updates, state.healed_state, params, **extra)
            updates, healed_state = update_if(is_taken, step, state.healed_state)
            updates = jax.tree.map(lambda x: shorten(x) if is_float(x) else x, updates)
            return updates, state._replace(healed_state=healed_state)

        return optax.GradientTransformationExtraArgs(init, update)

    def __call__(self, weights: PyTree, opt_state: PyTree, *args: Any, **kwargs: Any) -> Any:
        """What `step` returns. In a trial the loss may be that of the earlier weights."""
        healing = self._healing = self._healing or self._start(opt_state)
        self._weights.live = weights
        is_held = healing.is_in_trial
        earlier = healing.earlier
        if is_held:
            self._present = self._weights.copy(None) if self._present is None else self._present
            self._weights.put(self._present if earlier is None else earlier)
            opt_state = _with_factor(opt_state, 0.0)
        self._weights.live, opt_state, loss, *rest = self._step(
            self._weights.live, opt_state, *args, **kwargs
        )
        if np.shape(loss) != () or not is_float(loss):
            raise ValueError("step must return the weights, the state, and then the loss.")
        self._losses.append(loss)
        self._metrics = {"rate_factor": healing.rate_factor}
        if is_held:
            self._weights.put(self._present)
            self._judge(healing, is_earlier=earlier is not None)
            opt_state = _with_factor(opt_state, healing.rate_factor)
        elif len(self._losses) == self._accumulate:
            self._follow(healing)
        weights, self._weights.live = self._weights.live, None
        return weights, opt_state, loss, *rest

    def metrics(self) -> dict[str, float]:
        """Of the last call. Record them over `funclip.metrics`, and incidents get a `cause`."""
        return self._metrics

    def _start(self, opt_state: PyTree) -> Healing:
        states = list(states_of(HealedState, opt_state).values())
        if len(states) != 1:
            raise ValueError(f"opt_state must hold one Healer.wrap, and has {len(states)}.")
        for guard in states_of(AnyGuardState, opt_state).values():
            if (guard.grad_mean is not None) != (self._accumulate > 1) or guard.micro_step != 0:
                raise ValueError(
                    "Give Healer the optimizer's accumulate, and start at a whole step."
                )
        if states_of(optax.MultiStepsState, opt_state):
            raise ValueError("Healer can't follow optax.MultiSteps. Give stabilize accumulate.")
        return Healing(self._weights, jax.process_index() == 0, float(states[0].rate_factor))

    def _follow(self, healing: Healing) -> None:
        """The device has this step to work on, while the host waits for the one before."""
        if self._unread:
            healing.follow(self._number - 1, _mean(self._unread), may_skip=False)
        healing.copy_if_due(self._number)
        self._unread = [] if healing.is_in_trial else self._losses
        self._losses = []
        self._number += 1

    def _judge(self, healing: Healing, is_earlier: bool) -> None:
        trial = None
        if len(self._losses) == self._accumulate:
            trial = healing.judge(self._number, _mean(self._losses))
            self._losses = []
            self._number += 1
        self._metrics = held_metrics(is_earlier, trial) | {"rate_factor": healing.rate_factor}
        if trial is not None:
            self._present = None
        if trial is not None and trial.gave_up:
            error: Any = RuntimeError(f"{trial} They are this error's `weights`.")
            error.weights = self._weights.live
            raise error


class _Weights:
    """Copies keep their sharding, so each host has its own shards. Making one doesn't wait."""

    live: PyTree = None

    def copy(self, spare: object) -> PyTree:
        return _moved(self.live, "pinned_host")

    def put(self, copy: PyTree) -> None:
        self.live = _moved(copy, "device")


def _moved(tree: PyTree, memory: str) -> PyTree:
    def move(x: Any) -> Any:
        if not isinstance(x, jax.Array):
            return x
        return jax.device_put(x, x.sharding.with_memory_kind(memory), may_alias=False)

    return jax.tree.map(move, tree)


def _with_factor(opt_state: PyTree, factor: float) -> PyTree:
    def replaced(node: Any) -> Any:
        if not isinstance(node, HealedState):
            return node
        return node._replace(rate_factor=jax.tree.map(lambda x: 0 * x + factor, node.rate_factor))

    return jax.tree.map(replaced, opt_state, is_leaf=lambda node: isinstance(node, HealedState))


def _mean(losses: list[Any]) -> float:
    return sum(map(float, losses)) / len(losses)


def _check_keeps_no_weights(optimizer: optax.GradientTransformation, params: PyTree) -> None:
    """By its states for two tiny sets of weights."""

    def state_for(value: float) -> list[Any]:
        tiny = jax.tree.map(
            lambda x: jnp.full((1,) * jnp.ndim(x), value, jnp.result_type(x)), params
        )
        return list(filter(is_float, jax.tree.leaves(optimizer.init(tiny))))

    with jax.ensure_compile_time_eval():
        pairs = zip(state_for(1), state_for(2), strict=True)
        if not all(np.array_equal(a, b, equal_nan=True) for a, b in pairs):
            raise ValueError("This optimizer keeps a copy of the weights, so Healer can't go back.")
