import numpy as np
import pytest

import offline_rl as orl
from offline_rl.data.stats import DatasetStats
from offline_rl.loader.holdout import Holdout


@pytest.mark.parametrize("differing", ["obs", "last action"])
def test_episodes_with_one_id_and_length_are_still_held_out_one_by_one(differing):
    def episode(number):
        if differing == "obs":
            return orl.from_arrays(np.full((10, 2), number), np.zeros(10, int))
        return orl.from_arrays(np.zeros((10, 2)), [0] * 9 + [number])

    source = sum(map(episode, range(1, 40)), episode(0))._source
    stats = DatasetStats.merge(DatasetStats.of(block, {}) for block in source.map())
    holdout = Holdout.choose(stats, 0.1)
    assert holdout.episodes == sum(len(holdout.held_out_side(b)) for b in source.map()) == 4
    assert sum(len(holdout.training_side(block)) for block in source.map()) == 36
