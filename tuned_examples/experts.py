"""Scripted players, for the examples to record."""

import gymnasium as gym
import numpy as np


def cartpole_expert(obs: np.ndarray) -> int:
    """Scores 500, the most there is."""
    return int(obs @ [0.1, 0.4, 3.0, 1.0] > 0)


def cartpole_novice(obs: np.ndarray) -> int:
    """Watches only the pole's angle, and drops it within about 40 steps."""
    return int(obs[2] > 0)


def pendulum_expert(obs: np.ndarray) -> np.ndarray:
    """Pumps energy in until the pendulum is nearly upright, then balances it."""
    angle, speed = np.arctan2(obs[1], obs[0]), obs[2]
    if obs[0] > 0.85:
        return np.clip([-10 * angle - 2 * speed], -2, 2)
    shortfall = 15 * (1 - obs[0]) - speed**2 / 2
    return np.clip([2 * shortfall * (1 if speed >= 0 else -1)], -2, 2)


class WithoutVelocities(gym.ObservationWrapper):
    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))

    def observation(self, obs: np.ndarray) -> np.ndarray:
        return obs[[0, 2]]


def blind_cartpole() -> gym.Env:
    return WithoutVelocities(gym.make("CartPole-v1"))


class BlindExpert:
    """Plays that environment by working the velocities out from the step before."""

    __name__ = "blind_expert"

    def reset(self) -> None:
        self.before: np.ndarray | None = None

    def __call__(self, obs: np.ndarray) -> int:
        speeds = (obs - (obs if self.before is None else self.before)) / 0.02
        self.before = obs
        return cartpole_expert(np.array([obs[0], speeds[0], obs[1], speeds[1]]))
