import numpy as np
import pytest
from helpers import joined, random_episodes, stacked, steps_by_action

import offline_rl as orl
from offline_rl.connectors import FrameStack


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


def test_chunks_of_many_environments_are_written_once_and_never_moved():
    buffer = orl.EpisodeBuffer(bytes="1MB")
    for t in range(0, 200, 5):
        before = {name: column.copy() for name, column in buffer._columns.items()}
        used = buffer._rows_ever_used
        for env in range(4):
            obs = 1000 * env + np.arange(t, t + 6)
            buffer.add(orl.Episode(obs=obs, actions=obs[:5], id=env, first_step=t))
        if t:
            np.testing.assert_array_equal(buffer._columns["obs"][:used], before["obs"][:used])
    assert buffer.nbytes == 4 * 201 * 16
    batch = joined(orl.batches(buffer, steps=4, n_step=3, batch_size=200))
    assert len(set(batch["action"])) == 800
    np.testing.assert_array_equal(batch["next_obs"], batch["obs"] + batch["n_step"])
    np.testing.assert_array_equal(batch["n_step"], np.minimum(3, 200 - batch["obs"] % 1000))


def test_a_refused_episode_does_not_decide_the_columns():
    buffer = orl.EpisodeBuffer(steps=3)
    with pytest.raises(orl.UserError, match="larger than the whole buffer"):
        buffer.add(orl.Episode(obs=np.zeros((5, 4)), actions=np.zeros(5, int)))
    buffer.add(orl.Episode(obs=np.zeros((2, 2)), actions=np.zeros(2, int)))
    assert len(buffer) == 2
