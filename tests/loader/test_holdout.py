import numpy as np
import pytest
from helpers import TINY, dataset, random_episodes, train

import offline_rl as orl
from offline_rl.core.memory import Budget
from offline_rl.data.stats import DatasetStats
from offline_rl.loader.holdout import Holdout
from offline_rl.training.request import RunRequest
from offline_rl.training.setup import set_up
from offline_rl.training.start import Start


@pytest.mark.parametrize("differing", ["obs", "last action"])
def test_episodes_with_one_id_and_length_are_still_held_out_one_by_one(differing):
    def episode(number):
        if differing == "obs":
            return orl.from_arrays(np.full((10, 2), number + 0.5), np.zeros(10, int))
        return orl.from_arrays(np.zeros((10, 2)), [0] * 9 + [number])

    source = sum(map(episode, range(1, 40)), episode(0))._source
    stats = DatasetStats.merge(DatasetStats.of(block, {}) for block in source.map())
    holdout = Holdout.choose(source, stats, {}, 0.1)
    assert holdout.episodes == sum(len(holdout.held_out_side(b)) for b in source.map()) == 4
    assert sum(len(holdout.training_side(block)) for block in source.map()) == 36


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("case", ["text", "number", "in a vector", "action", "one-hot action"])
def test_every_case_stays_in_training_and_the_share_is_still_held_out(seed, case, tmp_path):
    """Twenty tasks have one episode each, and one task has forty."""
    rng = np.random.default_rng(seed)
    task = np.repeat(rng.permutation([*range(1, 21), *[0] * 40]), 3)
    obs = {"x": rng.normal(size=180)}
    tasks = {
        "text": [f"task {n}" for n in task],
        "number": task,
        "in a vector": np.c_[obs["x"], np.eye(21)[task]],
    }
    if case in tasks:
        obs["task"] = tasks[case]
    actions = {"action": task, "one-hot action": np.eye(21)[task]}.get(case, obs["x"])
    data = orl.from_arrays(obs, actions, episode_id=np.arange(180) // 3)
    setup = set_up(
        RunRequest.of(orl.BC(), data, None, TINY, {"holdout": 0.3}), Start(), Budget(10**9)
    )
    (is_held_out,) = data._source.map(setup.task.data.holdout.is_held_out)
    assert is_held_out.sum() == 18 and not task[::3][is_held_out].any()


def test_with_no_episode_to_spare_none_is_held_out(tmp_path):
    store = np.repeat(np.arange(8), 20)
    data = orl.from_arrays([f"store {n}" for n in store], store, episode_id=store)
    result = train(orl.BC(lr=0.02), data, tmp_path, steps=80)
    assert result.policy.act([f"store {n}" for n in range(8)]).tolist() == list(range(8))
    assert "val_nll" not in result.metrics


def test_no_part_of_a_mix_is_held_out_whole(tmp_path):
    parts = [dataset([episode]) for episode in random_episodes(0, count=10)]
    assert train(orl.BC(), orl.mix(parts), tmp_path, holdout=0.5).steps == 5
