import numpy as np
import pytest
from helpers import held_as, joined, random_episodes, train

import offline_rl as orl
from offline_rl.connectors import ScaleRewards


@pytest.mark.parametrize("store", ["resident", "mapped", "streamed", "buffer"])
def test_the_best_and_the_worst_return_end_up_a_spread_apart(store):
    episodes = random_episodes(0, count=16)
    data, options = held_as(store, episodes, "30kB")
    batch = joined(orl.batches(data, connectors=[ScaleRewards(50)], columns=["reward"], **options))
    returns = [episode.rewards.sum() for episode in episodes]
    rewards = np.concatenate([episode.rewards for episode in episodes])
    expected = rewards[batch["action"]] * 50 / (max(returns) - min(returns))
    np.testing.assert_allclose(batch["reward"], expected, rtol=1e-5)


def test_equal_returns_leave_the_rewards_and_acting_needs_none(log, tmp_path):
    chain = [ScaleRewards()]
    batch = next(orl.batches(orl.read(log), connectors=chain, columns=["reward"]))
    assert batch["reward"].eq(1).all()
    train(orl.IQL(), orl.read(log), tmp_path / "run", connectors=chain)
    assert orl.load_policy(tmp_path / "run").act([0, 1]) in (0, 1)
