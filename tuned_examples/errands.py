"""A robot that is told in words which of four rooms to drive to. The rooms move each episode."""

import itertools
from typing import Any

import gymnasium as gym
import numpy as np
import pandas as pd

import offline_rl as orl

ROOMS = [
    ["the kitchen", "the place where we cook", "the stove"],
    ["the garden", "the flowers outside", "the lawn"],
    ["the bedroom", "the place where we sleep", "the bed"],
    ["the garage", "the place where the car is parked", "the car"],
]
SENTENCES = [
    "go to {}", "Drive to {}.", "please head for {}", "I need you at {}", "Find {}!",
    "move towards {} now", "can you get to {}?", "{} is your goal",
]  # fmt: skip
# No demonstration has any of these sentences, or any of the names after each room's first.
NEW_ROOMS = [
    ["the kitchen", "the oven", "the cooking area"],
    ["the garden", "the grass", "the flower beds in the yard"],
    ["the bedroom", "the mattress", "the sleeping area"],
    ["the garage", "the vehicle", "the parking spot"],
]
NEW_SENTENCES = ["Make your way over to {}.", "hurry up and reach {}", "Would you visit {} for me?"]
_SPEED, _NEAR, _MOST_STEPS = 0.15, 0.15, 20


class Errands(gym.Env[Any, Any]):
    """Pays 1 at the room that was asked for, and ends at any room."""

    action_space = gym.spaces.Box(-1, 1, (2,))
    observation_space = gym.spaces.Dict(
        rooms=gym.spaces.Box(-np.inf, np.inf, (8,)), task=gym.spaces.Text(100)
    )

    def __init__(self, new_wordings: bool = False) -> None:
        sentences, rooms = (NEW_SENTENCES, NEW_ROOMS) if new_wordings else (SENTENCES, ROOMS)
        self._tasks = [
            [sentence.format(name) for sentence, name in itertools.product(sentences, names)]
            for names in rooms
        ]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        super().reset(seed=seed)
        self.wanted = int(self.np_random.integers(4))
        self._task = str(self.np_random.choice(self._tasks[self.wanted]))
        angles = (self.np_random.permutation(4) + self.np_random.uniform()) * np.pi / 2
        # Where each room is, as the robot sees it.
        self.rooms = np.stack([np.cos(angles), np.sin(angles)], 1)
        self._steps = 0
        return self._obs(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Any]:
        self.rooms = self.rooms - _SPEED * np.clip(action, -1, 1)
        self._steps += 1
        is_near = np.linalg.norm(self.rooms, axis=1) < _NEAR
        reward = float(is_near[self.wanted])
        return self._obs(), reward, bool(is_near.any()), self._steps == _MOST_STEPS, {}

    def _obs(self) -> dict[str, Any]:
        return {"rooms": self.rooms.ravel().astype(np.float32), "task": self._task}


def demonstrations(steps: int, seed: int) -> orl.Dataset:
    """A driver with a shaky hand, as a table with a row for each step."""
    env, rng = Errands(), np.random.default_rng(seed)
    rows: list[dict[str, Any]] = []
    for episode in itertools.count():
        obs, _ = env.reset(seed=int(rng.integers(2**31)))
        terminated = truncated = False
        while not (terminated or truncated):
            way = env.rooms[env.wanted]
            action = np.clip(way / np.linalg.norm(way) + rng.normal(0, 0.3, 2), -1, 1)
            row = {"episode_id": episode, **obs, "action": action}
            obs, reward, terminated, truncated, _ = env.step(action)
            rows.append(row | {"reward": reward, "terminated": terminated})
        if len(rows) >= steps:
            break
    return orl.read(pd.DataFrame(rows), columns={"obs": ["rooms", "task"]})
