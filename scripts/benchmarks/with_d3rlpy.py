"""d3rlpy on arrays in memory. Its update loop is timed bare, without `fit`'s logging."""

from pathlib import Path
from typing import Any

import d3rlpy
import numpy as np
import timing
from timing import BATCH, Result


def dataset(folder: Path) -> Any:
    obs, action, episode = (
        np.load(folder / f"{name}.npy") for name in ("obs", "action", "episode")
    )
    ends = np.append(np.diff(episode) != 0, True)
    if obs.ndim == 2:
        return d3rlpy.dataset.MDPDataset(obs, action, np.zeros(len(obs)), ends)
    picker = d3rlpy.dataset.FrameStackTransitionPicker(4)
    return d3rlpy.dataset.MDPDataset(
        obs[:, None], action, np.zeros(len(obs)), ends, transition_picker=picker
    )


def stacks(folder: Path) -> Result:
    data = dataset(folder)
    first = data.sample_transition_batch(BATCH).observations.astype(np.uint8)
    return timing.repeat(lambda: data.sample_transition_batch(BATCH), BATCH) | timing.pixels(first)


def training(folder: Path, batch_size: int, seconds: float, **config: Any) -> Result:
    data, algorithm = (
        dataset(folder),
        d3rlpy.algos.DiscreteBCConfig(batch_size=batch_size, **config).create(),
    )
    algorithm.build_with_dataset(data)
    return timing.repeat(
        lambda: algorithm.update(data.sample_transition_batch(batch_size)), batch_size, seconds
    )


def pong(folder: Path) -> Result:
    return training(
        folder, BATCH, 10, observation_scaler=d3rlpy.preprocessing.PixelObservationScaler()
    )


def cartpole(folder: Path) -> Result:
    return training(folder, 1024, 5)


def iql(folder: Path) -> Result:
    obs, action, reward, episode = (
        np.load(folder / f"{name}.npy") for name in ("obs", "action", "reward", "episode")
    )
    ends = np.append(np.diff(episode) != 0, True)
    data = d3rlpy.dataset.MDPDataset(obs, action, reward, np.zeros_like(ends), ends)
    algorithm = d3rlpy.algos.IQLConfig(batch_size=BATCH).create()
    algorithm.build_with_dataset(data)
    return timing.repeat(lambda: algorithm.update(data.sample_transition_batch(BATCH)), BATCH, 6)


if __name__ == "__main__":
    timing.main(globals())
