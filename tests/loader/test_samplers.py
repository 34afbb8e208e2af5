"""The samplers against naive loops. Each step's action is unique, so it tells which step it is."""

import collections
import dataclasses

import numpy as np
import pytest
from helpers import dataset, held_as, joined, random_episodes, stacked, steps_by_action

import offline_rl as orl
from offline_rl.connectors import FrameStack, ReturnsToGo, StateColumns
from offline_rl.core.randomness import permute

HOMES = ["resident", "mapped", "buffer", "streamed"]
pytestmark = pytest.mark.filterwarnings("ignore:The data takes")


def sample(home, episodes, **options):
    # So small that a stream cuts longer episodes into chunks.
    data, budget = held_as(home, episodes, "30kB")
    return joined(orl.batches(data, batch_size=16, **budget, **options))


@pytest.mark.parametrize("size", [1, 2, 3, 17, 1000, 4097])
def test_a_pass_is_a_permutation(size):
    assert sorted(permute(np.arange(size), size, 5)) == list(range(size))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("n_step", [1, 3, (1, 4)])
@pytest.mark.parametrize("home", HOMES)
def test_transitions(home, n_step, seed):
    episodes = random_episodes(seed, count=12, longest=40)
    batch = sample(home, episodes, connectors=[FrameStack(3)], n_step=n_step, gamma=0.9, seed=seed)
    steps = steps_by_action(episodes)
    usable = [a for a, (e, t) in steps.items() if t + 1 < len(e.obs) or e.terminated]
    assert sorted(batch["action"]) == usable
    for row, action in enumerate(batch["action"]):
        (episode, t), n = steps[action], int(batch["n_step"][row])
        room = (len(episode) if episode.terminated else len(episode.obs) - 1) - t
        assert n == min(n_step, room) if isinstance(n_step, int) else 1 <= n <= min(4, room)
        terminal = episode.terminated and t + n == len(episode)
        assert batch["reward"][row] == pytest.approx(
            sum(0.9**k * episode.rewards[t + k] for k in range(n)), abs=1e-5
        )
        assert batch["discount"][row] == pytest.approx(0 if terminal else 0.9**n)
        np.testing.assert_array_equal(batch["obs"][row], stacked(episode, t))
        if not terminal:
            np.testing.assert_array_equal(batch["next_obs"][row], stacked(episode, t + n))
    assert isinstance(n_step, int) or set(batch["n_step"]) == {1, 2, 3, 4}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("burn_in", "lookback"), [(0, 0), (2, 0), (0, 3), (2, 1)])
@pytest.mark.parametrize("home", HOMES)
def test_sequences(home, burn_in, lookback, seed):
    episodes = random_episodes(seed, count=10, longest=30)
    batch = sample(
        home,
        episodes,
        connectors=[FrameStack(3)],
        seq_len=5,
        burn_in=burn_in,
        lookback=lookback,
        epochs=2,
        seed=seed,
    )
    steps = steps_by_action(episodes)
    assert collections.Counter(batch["action"][batch["mask"]]) == dict.fromkeys(steps, 2)
    for obs, actions, mask in zip(batch["obs"], batch["action"], batch["mask"], strict=True):
        slots = np.flatnonzero(mask)
        episode, first = steps[actions[slots[0]]]
        assert slots[0] == lookback + min(first, burn_in) and len(slots) <= 5
        for slot in range(lookback + burn_in + 5):
            t = first + slot - slots[0]
            real = t >= 0 and slot <= slots[-1]
            np.testing.assert_array_equal(obs[slot], stacked(episode, t) if real else 0)
            assert actions[slot] == (episode.actions[t] if real else 0)


def test_n_step_with_sequences_is_refused():
    with pytest.raises(orl.UserError, match="n-step returns do not go with sequences"):
        orl.batches(dataset(random_episodes(0)), seq_len=4, n_step=2)


def test_returns_of_a_delayed_reward():
    data = orl.from_arrays(
        np.zeros((5, 1)), np.arange(5), [0, 0, 0, 0, 1], terminated=[0, 0, 0, 0, 1]
    )
    batch = joined(orl.batches(data, connectors=[ReturnsToGo(0.99)]))
    assert batch["returns"][np.argsort(batch["action"])] == pytest.approx(
        [0.9606, 0.9703, 0.9801, 0.99, 1], abs=5e-5
    )


@pytest.mark.parametrize("home", HOMES)
def test_returns_cover_whole_episodes(home):
    episodes = random_episodes(0, longest=70)
    batch, steps = sample(home, episodes, connectors=[ReturnsToGo(0.9)]), steps_by_action(episodes)
    for action, found in zip(batch["action"], batch["returns"], strict=True):
        episode, t = steps[action]
        assert found == pytest.approx(
            sum(0.9**k * r for k, r in enumerate(episode.rewards[t:])), abs=1e-5
        )


def test_state_columns():
    episodes = [
        dataclasses.replace(e, extras={"state_out": e.obs[: len(e), :2] + 1})
        for e in random_episodes(0)
    ]
    steps = steps_by_action(episodes)
    batch = sample("resident", episodes, connectors=[StateColumns(recorded=True)], seq_len=4)
    for row, slot in zip(*np.nonzero(batch["mask"]), strict=True):
        episode, t = steps[batch["action"][row, slot]]
        np.testing.assert_array_equal(
            batch["state_in"][row, slot], episode.extras["state_out"][t - 1] if t else 0
        )
        np.testing.assert_array_equal(
            batch["next_state_in"][row, slot], episode.extras["state_out"][t]
        )
    initial = sample("resident", episodes, connectors=[StateColumns(size=6)], seq_len=4)
    assert (
        initial["state_in"].shape[1:] == initial["next_state_in"].shape[1:] == (4, 6)
        and not initial["state_in"].any()
    )


def test_the_order_follows_the_seed_and_changes_each_pass():
    episodes = random_episodes(0, count=30)
    first, again, other = (
        sample("resident", episodes, seed=seed, epochs=2)["action"] for seed in (0, 0, 1)
    )
    assert list(first) == list(again) != list(other)
    assert list(first[: len(first) // 2]) != list(first[len(first) // 2 :])
