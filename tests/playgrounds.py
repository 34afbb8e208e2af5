"""Small environments with goals, or with a reward for success alone."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict

PLANE = Box(-2, 2, (2,), np.float32)


class Reach(gym.Env):
    """A point moves up to 0.1 a step on each axis. Its goal is in `info`, as in OGBench."""

    observation_space, action_space = PLANE, Box(-1, 1, (2,), np.float32)
    longest = 30

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal = self.np_random.uniform(-1, 1, (2, 2)).astype(np.float32)
        self.goal = np.float32((options or {}).get("goal", self.goal))
        self.steps = 0
        return self.observed(), {"goal": self.goal}

    def step(self, action):
        self.place = np.float32(self.place + 0.1 * np.clip(action, -1, 1)).clip(-1.2, 1.2)
        self.steps += 1
        success = bool(np.abs(self.place - self.goal).max() < 0.15)
        is_cut = self.steps >= self.longest and not success
        return self.observed(), float(success), success, is_cut, {"success": success}

    def observed(self):
        return self.place


class Home(Reach):
    """The goal is always the middle."""

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed, options={"goal": [0, 0]})


class RoboticsReach(Reach):
    """As in Gymnasium-Robotics."""

    observation_space = Dict(observation=PLANE, achieved_goal=PLANE, desired_goal=PLANE)

    def reset(self, **arguments):
        return super().reset(**arguments)[0], {}

    def step(self, action):
        *outcome, info = super().step(action)
        return *outcome, {"is_success": np.float32(info["success"])}

    def observed(self):
        return {"observation": -self.place, "achieved_goal": self.place, "desired_goal": self.goal}


class Wanderer:
    """Keeps a random heading for a few steps."""

    def __init__(self):
        self.rng, self.heading = np.random.default_rng(0), np.zeros(2)

    def __call__(self, obs):
        if self.rng.random() < 0.2:
            self.heading = self.rng.uniform(-1, 1, 2)
        return np.float32(self.heading)
