"""PPO on CartPole, by the manual's recipe for stable-baselines3."""

from typing import Any

import gymnasium
from stable_baselines3 import PPO

from funclip import History, bridge

ROLLOUT, ROLLOUTS = 1024, 15
STEPS_A_ROLLOUT = 10 * ROLLOUT // 64  # PPO's ten epochs, in minibatches of 64
HURT_ROLLOUT = 10
START = (HURT_ROLLOUT - 1) * STEPS_A_ROLLOUT + 1


def run(seed: int, reward_factor: float = 1.0) -> History:
    """From `HURT_ROLLOUT` on, rewards are multiplied by the factor, as by a change of units."""

    def reward(value: Any) -> float:
        is_hurt = agent.num_timesteps >= (HURT_ROLLOUT - 1) * ROLLOUT
        return value * (reward_factor if is_hurt else 1)

    game: Any = gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), reward)
    agent = PPO("MlpPolicy", game, max_grad_norm=float("inf"), n_steps=ROLLOUT, seed=seed)
    policy = agent.policy
    optimizer = bridge.stabilize(policy.optimizer, max_norm=0.5, model=policy, rl=True)
    policy.optimizer = optimizer
    agent.learn(ROLLOUT * (ROLLOUTS if reward_factor == 1 else HURT_ROLLOUT))
    return optimizer.history()
