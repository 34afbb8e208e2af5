"""RLlib's offline pipeline and BC, with the learner in the driver."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import gymnasium as gym
import imagecodecs
import numpy as np
import pyarrow.parquet as pq
import ray
import timing
import torch
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.offline.offline_prelearner import OfflinePreLearner
from timing import BATCH, PASSES, Result

CPUS = len(os.sched_getaffinity(0))
VECTORS = gym.spaces.Box(-np.inf, np.inf, (4,)), gym.spaces.Discrete(2)
MLP = {"fcnet_hiddens": [256, 256], "fcnet_activation": "relu"}


def build(
    files: list[Path],
    spaces: Any,
    model: dict[str, Any],
    batch_size: int,
    mappers: int = 1,
    **data: Any,
) -> Any:
    ray.init(num_cpus=CPUS, include_dashboard=False, log_to_driver=False)
    torch.set_num_threads(CPUS)
    config = BCConfig().environment(observation_space=spaces[0], action_space=spaces[1])
    config = config.training(train_batch_size_per_learner=batch_size).rl_module(model_config=model)
    rows = sum(pq.read_metadata(file).num_rows for file in set(files))
    data = {"dataset_num_iters_per_learner": PASSES * rows // batch_size} | data
    # Mappers that reserve whole CPUs would leave none for reading.
    mapping = {"concurrency": mappers, "num_cpus": 0.4}
    return config.offline_data(
        input_=list(map(str, files)), map_batches_kwargs=mapping, **data
    ).build_algo()


def after_each_update(algorithm: Any, hook: Callable[[], None]) -> None:
    learner = algorithm.learner_group._learner
    update = learner._update

    def hooked(*args: Any, **kwargs: Any) -> Any:
        result = update(*args, **kwargs)
        hook()
        return result

    learner._update = hooked


def timed_passes(algorithm: Any, batch_size: int) -> Result:
    """From the first update to the last."""
    marks = []
    after_each_update(algorithm, lambda: marks.append(timing.now()))
    algorithm.train()
    return timing.result((len(marks) - 1) * batch_size, marks[0], marks[-1])


def step_rows(folder: Path) -> Result:
    """From the first row mapped, since the first batch arrives only when many are ready."""
    marks = Path.cwd()

    class Marking(OfflinePreLearner):
        def __call__(self, batch: Any) -> Any:
            if not (mark := marks / f"{os.getpid()}.npy").exists():
                np.save(mark, timing.now())
            return super().__call__(batch)

    options = {"materialize_mapped_data": False, "prelearner_class": Marking}
    algorithm = build(sorted(folder.iterdir()), VECTORS, MLP, 1024, CPUS, **options)
    (iterator,) = algorithm.offline_data.sample(1024, return_iterator=True, num_shards=0)
    rows = sum(len(next(iter(batch.values()))) for batch in iterator.iter_batches(batch_size=1024))
    return timing.result(rows, np.min([np.load(mark) for mark in marks.glob("*.npy")], 0))


def cartpole(folder: Path) -> Result:
    algorithm = build(
        sorted(folder.iterdir()), VECTORS, MLP, 1024, CPUS, materialize_mapped_data=True
    )
    return timed_passes(algorithm, 1024)


def first_update(folder: Path) -> Result:
    algorithm = build(
        sorted(folder.iterdir()),
        VECTORS,
        MLP,
        1024,
        materialize_mapped_data=False,
        dataset_num_iters_per_learner=1,
    )
    found: list[Result] = []
    after_each_update(algorithm, lambda: found.append(timing.since_launch()))
    algorithm.train()
    return found[0]


def decode(rows: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    frames = [
        [cv2.resize(imagecodecs.png_decode(png), (64, 64)) for png in stack]
        for stack in rows["o_t"]
    ]
    obs = np.array(frames).transpose(0, 2, 3, 1).astype(np.float32, order="C") / 255
    # BC never looks at the next observation, so it is not decoded.
    return {
        "obs": obs,
        "new_obs": obs,
        "actions": rows["a_t"],
        "rewards": rows["r_t"],
        "terminateds": rows["d_t"] == 0,
    }


def pong(folder: Path) -> Result:
    spaces = gym.spaces.Box(0, 1, (64, 64, 4)), gym.spaces.Discrete(6)
    model = {
        "conv_filters": [[16, 4, 2], [32, 4, 2], [64, 4, 2], [128, 4, 2]],
        "head_fcnet_hiddens": [256],
    }
    # Both passes are one stream, since RLlib starts its workers again for each.
    algorithm = build(
        sorted(folder.iterdir()) * PASSES, spaces, model, BATCH, materialize_mapped_data=False
    )
    algorithm.offline_data.data = algorithm.offline_data.data.map_batches(
        decode, batch_size=BATCH, num_cpus=0.4
    )
    return timed_passes(algorithm, BATCH)


if __name__ == "__main__":
    timing.main(globals())
