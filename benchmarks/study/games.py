"""Sparse rewards: on most steps the gradient is only that of a regularizer.

Each game is a lock. The policy is shown one of a few prompts, picks `length` actions, and is paid 1
only if all are right. A bandit is a lock of length one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, random

from study.problems import WIDTH, matrices


class Episodes(NamedTuple):
    log_policy: Array  # episode x position x action, under the weights being trained
    taken: Array  # episode x position: the log probability of the action that was taken
    ratios: Array  # its probability, over that under the weights that played
    values: Array
    old_values: Array
    rewards: Array  # episode x 1


def entropy(log_policy: Array) -> Array:
    return -jnp.sum(jnp.exp(log_policy) * log_policy, -1).mean()


def reinforce(x: Episodes) -> Array:
    """Williams (1992), with an entropy bonus."""
    return -jnp.mean(x.rewards * x.taken) - 0.01 * entropy(x.log_policy)


def ppo(x: Episodes) -> Array:
    """Schulman et al., arXiv 1707.06347."""
    advantages = x.rewards - x.old_values
    gain = jnp.minimum(x.ratios * advantages, x.ratios.clip(0.8, 1.2) * advantages).mean()
    return -gain + 0.5 * jnp.mean((x.values - x.rewards) ** 2) - 0.01 * entropy(x.log_policy)


def group_relative(x: Episodes) -> Array:
    """Shao et al., arXiv 2402.03300, with a KL term towards the uniform policy."""
    advantages = (x.rewards - x.rewards.mean()) / (x.rewards.std() + 1e-4)
    gap = -jnp.log(x.log_policy.shape[-1]) - x.taken
    return jnp.mean(-x.ratios * advantages + 0.01 * (jnp.exp(gap) - gap - 1))


@dataclass(frozen=True)
class Game:
    """Each batch has `episodes` of one prompt, and serves for `epochs` steps."""

    objective: Callable[[Episodes], Array]
    actions: int
    length: int = 1
    prompts: int = 1
    episodes: int = 8
    epochs: int = 1

    def init(self, key: Array) -> Any:
        params = matrices(key, states=(WIDTH, self.prompts * self.length), pi=(WIDTH, self.actions))
        return params | {"pi": 0.1 * params["pi"], "value": jnp.zeros(WIDTH)}

    def loss(self, params: Any, player: Any, key: Array) -> Array:
        keys = random.split(key)
        prompt = random.randint(keys[0], (), 0, self.prompts)
        (now, values), (then, old_values) = (
            [x[prompt] for x in self._policy(weights)] for weights in (params, player)
        )
        actions = random.categorical(keys[1], then, shape=(self.episodes, self.length))
        rewards = (actions == self._code()[prompt]).all(1, keepdims=True).astype(float)
        taken, old_taken = (x[jnp.arange(self.length), actions] for x in (now, then))
        ratios = jnp.exp(taken - old_taken)
        return self.objective(Episodes(now[None], taken, ratios, values, old_values, rewards))

    def regret(self, params: Any) -> Array:
        """The chance that an episode goes unpaid."""
        right = jnp.take_along_axis(self._policy(params)[0], self._code()[..., None], -1)
        return 1 - jnp.exp(right.sum((1, 2))).mean()

    def _policy(self, params: Any) -> tuple[Array, Array]:
        hidden = jnp.tanh(params["states"].T).reshape(self.prompts, self.length, WIDTH)
        return jax.nn.log_softmax(hidden @ params["pi"]), hidden @ params["value"]

    def _code(self) -> Array:
        return random.randint(random.key(1234), (self.prompts, self.length), 0, self.actions)
