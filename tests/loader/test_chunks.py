import dataclasses

import numpy as np
import pytest
from helpers import held_as, joined, random_episodes

import offline_rl as orl
from offline_rl.connectors import FrameStack, NormalizeObs, RelativeActions, ScaleActions


def numbered(seed):
    """An observation's last entry is its step's number, and actions are vectors."""
    episodes = []
    for episode in random_episodes(seed, count=16, longest=150 if seed == 0 else 12, final=True):
        obs = np.c_[episode.obs, [*episode.actions, -1]].astype("f4")
        actions = np.random.default_rng(seed).normal(size=(len(episode), 2)).astype("f4")
        episodes.append(dataclasses.replace(episode, obs=obs, actions=actions + obs[:-1, 3:]))
    return episodes


def slow_samples(episodes, chunk):
    """By step number: the last three observations, the relative actions, and their mask."""
    samples = {}
    for episode in episodes:
        for t in range(len(episode)):
            history = [episode.obs[max(0, t - back)] for back in (2, 1, 0)]
            steps = [min(t + ahead, len(episode) - 1) for ahead in range(chunk)]
            actions = [episode.actions[step] - [episode.obs[t, 1], 0] for step in steps]
            mask = [t + ahead < len(episode) for ahead in range(chunk)]
            samples[int(episode.obs[t, 3])] = np.concatenate(history), np.array(actions), mask
    return samples


@pytest.mark.parametrize("store", ["resident", "mapped", "streamed", "buffer"])
@pytest.mark.parametrize(("seed", "chunk"), [(0, 5), (1, 1), (2, 16)])
def test_chunks_match_a_slow_loop(store, seed, chunk):
    episodes = numbered(seed)
    expected = slow_samples(episodes, chunk)
    data, options = held_as(store, episodes, stream_budget="60kB")
    chain = [RelativeActions(indices=(1, None)), FrameStack(3, pad="first")]
    found = joined(orl.batches(data, connectors=chain, chunk=chunk, batch_size=7, **options))
    assert sorted(found["obs"][:, -1]) == sorted(expected)
    for obs, actions, mask in zip(found["obs"], found["action"], found["chunk_mask"], strict=True):
        history, relative, is_real = expected[int(obs[-1])]
        np.testing.assert_array_equal(obs, history)
        np.testing.assert_allclose(actions, relative, atol=1e-4)
        assert mask.tolist() == is_real


def test_a_stage_after_a_relative_one_is_fitted_on_whole_chunks():
    data, _ = held_as("resident", numbered(1), None)
    chain = [RelativeActions(indices=(3, 3)), ScaleActions(), NormalizeObs()]
    actions = joined(orl.batches(data, connectors=chain, chunk=8))["action"]
    np.testing.assert_allclose(
        [actions.min((0, 1)), actions.max((0, 1))], [[-1, -1], [1, 1]], atol=1e-5
    )


def test_each_step_of_a_sequence_has_its_chunk():
    episodes = numbered(2)
    expected = slow_samples(episodes, 3)
    chain = [RelativeActions(indices=(1, None))]
    found = joined(
        orl.batches(held_as("resident", episodes, None)[0], connectors=chain, chunk=3, seq_len=4)
    )
    steps = found["mask"]
    assert steps.sum() == len(expected) and not found["chunk_mask"][~steps].any()
    for obs, actions in zip(found["obs"][steps], found["action"][steps], strict=True):
        np.testing.assert_allclose(actions, expected[int(obs[-1])][1], atol=1e-4)
