"""The samplers against naive loops. Each step's action is unique, so it tells which step it is."""

import collections
import dataclasses

import numpy as np
import pytest
from helpers import dataset, joined, random_episodes

import offline_rl as orl
from offline_rl.connectors import FrameStack, ReturnsToGo, StateColumns
from offline_rl.core.randomness import permute

HOMES = ["resident", "buffer", "streamed"]


def sample(home, episodes, **options):
    if home == "buffer":
        data = orl.EpisodeBuffer(steps=10_000)
        for episode in episodes:
            data.add(episode)
    else:
        data = dataset(episodes)
    # So small that longer episodes are cut into chunks.
    budget = {"stream": True, "memory_budget": "30kB"} if home == "streamed" else {}
    return joined(orl.batches(data, batch_size=16, **budget, **options))


def steps_by_action(episodes):
    return {
        action: (episode, t) for episode in episodes for t, action in enumerate(episode.actions)
    }


def stacked(episode, t):
    return np.concatenate([episode.obs[s] if s >= 0 else np.zeros(3) for s in range(t - 2, t + 1)])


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


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("capacity", [{"steps": 30}, {"bytes": 900}])
def test_the_buffer_joins_chunks_and_evicts_the_oldest(seed, capacity):
    rng, buffer, episodes = (
        np.random.default_rng(seed),
        orl.EpisodeBuffer(**capacity),
        random_episodes(seed, count=24, final=True),
    )
    steps, done = steps_by_action(episodes), dict.fromkeys(range(len(episodes)), 0)
    held = []
    while done:
        episode = episodes[rng.choice(list(done)[:2])]
        start = done[episode.id]
        stop = done[episode.id] = min(len(episode), start + int(rng.integers(1, 6)))
        last = stop == len(episode) and done.pop(episode.id) > 0
        ends = {"terminated": episode.terminated and last, "truncated": episode.truncated and last}
        buffer.add(
            orl.Episode(
                obs=episode.obs[start : stop + 1],
                actions=episode.actions[start:stop],
                rewards=episode.rewards[start:stop],
                id=episode.id,
                first_step=start,
                **ends,
            )
        )

        earlier = next((entry for entry in held if entry[0] == episode.id), None)
        held = [entry for entry in held if entry is not earlier] + [
            (episode.id, earlier[1] if earlier else start, stop)
        ]
        while sum(b - a for _, a, b in held) > capacity.get("steps", 99) or sum(
            b - a + 1 for _, a, b in held
        ) * 24 > capacity.get("bytes", 9999):
            held.pop(0)
        batch = joined(orl.batches(buffer, connectors=[FrameStack(3)], n_step=1))
        assert sorted(batch["action"]) == sorted(
            x for id_, a, b in held for x in episodes[id_].actions[a:b]
        )
        assert len(buffer) == len(batch["action"])
        for action, following in zip(batch["action"], batch["next_obs"], strict=True):
            own, t = steps[action]
            if t > next(a for id_, a, _ in held if id_ == own.id):
                np.testing.assert_array_equal(following, stacked(own, t + 1))


def test_batches_follow_a_buffer_that_changes():
    buffer, (old, _, new) = orl.EpisodeBuffer(steps=12), random_episodes(3, count=3)
    buffer.add(old)
    batches = orl.batches(buffer, steps=2, batch_size=64)
    assert set(next(batches)["action"].tolist()) == set(old.actions)
    buffer.clear()
    buffer.add(new)
    assert set(next(batches)["action"].tolist()) == set(new.actions)


def test_the_buffer_refuses_what_does_not_fit_and_keeps_what_it_has():
    buffer = orl.EpisodeBuffer(steps=5)
    buffer.add(orl.Episode(obs=np.zeros((2, 3)), actions=np.zeros(2)))
    with pytest.raises(orl.UserError, match="larger than the whole buffer"):
        buffer.add(orl.Episode(obs=np.zeros((6, 3)), actions=np.zeros(6)))
    with pytest.raises(orl.UserError, match=r"'obs' is float64\[4\]"):
        buffer.add(orl.Episode(obs=np.zeros((2, 4)), actions=np.zeros(2)))
    assert len(buffer) == 2
