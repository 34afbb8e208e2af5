"""PushT (Florence et al. 2021): Diffusion Policy's human demonstrations, and how it is scored."""

import importlib.util
import itertools
import os
from typing import Any

import gymnasium as gym
import numpy as np

import offline_rl as orl

INSTALL = 'pip install "pymunk<7" shapely && pip install --no-deps gym-pusht'
SIDE = 512


def demonstrations(path: str, episodes: int | None, pictures: bool) -> orl.Dataset:
    """The first episodes and their mirror images, with observations as the environment's are."""
    if pictures:
        columns = {"obs/pixels": "observation.image", "obs/agent_pos": "observation.state"}
    elif os.path.isdir(path):
        columns = {"obs": ["observation.state", "observation.environment_state"]}
    else:
        columns = {"obs": "state"}
    logged = list(itertools.islice(orl.read(path, columns=columns).episodes(), episodes))
    ids = np.concatenate([np.full(len(each), number) for number, each in enumerate(logged)])
    actions = np.concatenate([each.actions for each in logged])
    if pictures:
        obs = {key: np.concatenate([each.obs[key] for each in logged]) for key in logged[0].obs}
        pixels = obs["pixels"][:, ::-1, ::-1].swapaxes(1, 2)
        mirrored: Any = {"pixels": pixels, "agent_pos": mirror(obs["agent_pos"])}
    else:
        obs = np.concatenate([each.obs for each in logged])
        angle = (np.pi / 2 - obs[:, 4]) % (2 * np.pi)
        mirrored = np.column_stack([mirror(obs[:, :2]), mirror(obs[:, 2:4]), angle])
    as_logged = orl.from_arrays(obs, actions, episode_id=ids)
    return as_logged + orl.from_arrays(mirrored, mirror(actions), episode_id=ids + len(logged))


def mirror(points: np.ndarray) -> np.ndarray:
    """The block, its goal and the walls are all symmetric about this diagonal."""
    return SIDE - points[:, ::-1]


class HighestReward(gym.Wrapper):
    """Pays for each new best, so that an episode's return is its highest reward."""

    def reset(self, **options: Any) -> Any:
        self.best = 0.0
        return super().reset(**options)

    def step(self, action: Any) -> Any:
        obs, reward, *rest = super().step(action)
        gain = max(0.0, reward - self.best)
        self.best += gain
        return obs, gain, *rest


def can_play() -> bool:
    return importlib.util.find_spec("gym_pusht") is not None


def make_env(pictures: bool) -> gym.Env:
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    obs_type = "pixels_agent_pos" if pictures else "state"
    return HighestReward(gym.make("gym_pusht:gym_pusht/PushT-v0", obs_type=obs_type))
