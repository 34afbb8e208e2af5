"""Goals in hindsight, and the rewards of chunks, against slow loops."""

import dataclasses

import numpy as np
import pytest
from helpers import dataset, held_as, joined, random_episodes, train

import offline_rl as orl
from offline_rl.connectors import FrameStack

pytestmark = pytest.mark.filterwarnings("ignore:.*more than the budget")
GAMMA = 0.9


def placed(seed, longest=12, count=16):
    """An observation is its episode's number and its step."""
    episodes = random_episodes(seed, count=count, longest=longest)
    return [
        dataclasses.replace(e, obs=np.float32([[e.id, t] for t in range(len(e.obs))]))
        for e in episodes
    ]


def places(rows):
    return rows.astype(int).tolist()


@pytest.mark.parametrize("store", ["resident", "mapped", "streamed", "buffer"])
@pytest.mark.parametrize(("seed", "n_step"), [(0, 1), (1, 3), (2, 20)])
def test_the_reward_is_that_of_walking_the_transition_until_the_goal(store, seed, n_step):
    episodes = placed(seed)
    data, options = held_as(store, episodes, stream_budget="2MB")
    options |= {"n_step": n_step, "gamma": GAMMA, "epochs": 6, "batch_size": 16}
    found = joined(orl.batches(data, connectors=[], goals=True, **options))
    kinds = set()
    for row, (number, t) in enumerate(places(found["obs"])):
        episode, goal = episodes[number], places(found["goal_obs"][row])
        assert goal[1] < len(episodes[goal[0]].obs)
        reward, discount = (1, 0) if goal == [number, t] else (0, 1)
        for step in range(t, min(t + n_step, len(episode))):
            if goal == [number, step + 1]:
                reward, discount = discount, 0
            is_terminal = episode.terminated and step + 1 == len(episode)
            is_lost = step + 1 == len(episode.obs) and not episode.terminated
            discount *= 0 if is_terminal else 1 if is_lost else GAMMA
        assert (found["reward"][row], found["discount"][row]) == pytest.approx((reward, discount))
        kinds.add("elsewhere" if goal[0] != number else "reached" if reward else "own")
    assert {"elsewhere", "reached"} <= kinds


def test_a_goal_for_cloning_is_later_in_the_episode_and_mostly_near():
    episodes = placed(0, longest=3000, count=4)
    found = joined(orl.batches(dataset(episodes), connectors=[], goals=True))
    (number, t), (goal_number, goal_t) = found["obs"].T, found["goal_obs"].T
    last = np.array([len(each.obs) - 1 for each in episodes])[number.astype(int)]
    assert (goal_number == number).all() and (goal_t <= last).all()
    assert ((goal_t > t) | (t == last)).all()
    assert np.median((goal_t - t)[last - t > 500]) == pytest.approx(70, abs=10)


def test_a_goal_is_seen_with_no_history_as_act_sees_it():
    chain = [FrameStack(2, pad="first")]
    goals = joined(orl.batches(dataset(placed(0)), connectors=chain, goals=True))["goal_obs"]
    np.testing.assert_array_equal(goals[:, :2], goals[:, 2:])


@pytest.mark.parametrize("store", ["resident", "mapped"])
@pytest.mark.parametrize("goals", [False, True])
def test_any_number_of_ranks_share_out_the_same_goals_and_rewards(store, goals):
    def first_batches(**rank):
        data, options = held_as(store, placed(3), None)
        options |= {"goals": goals, "n_step": 3, "chunk": 3, "batch_size": 12, "connectors": []}
        return list(orl.batches(data, **options, **rank))[:4]

    ranks = [first_batches(rank=rank, world_size=3) for rank in range(3)]
    for whole, *parts in zip(first_batches(), *ranks, strict=True):
        for name, rows in joined(parts).items():
            np.testing.assert_array_equal(rows, whole[name], name)


def seen_by_flowq(episodes, out, **settings):
    seen = []

    class Looking(orl.FlowQ):
        def loss(self, nets, batch, step):
            seen.append(batch)
            return super().loss(nets, batch, step)

    algorithm = Looking(gamma=GAMMA, width=8, batch_size=64)
    train(algorithm, dataset(episodes), out, connectors=[], holdout=0, **settings)
    return joined(seen)


@pytest.mark.parametrize("chunk", [1, 4, 15])
def test_a_chunk_s_reward_and_discount_match_a_slow_loop(tmp_path, chunk):
    episodes = [dataclasses.replace(e, actions=e.actions[:, None] + 0.5) for e in placed(4)]
    found = seen_by_flowq(episodes, tmp_path, chunk=chunk)
    assert len(np.unique(found["obs"], axis=0)) == sum(map(len, episodes))
    for row, (number, t) in enumerate(places(found["obs"])):
        episode, reward, discount = episodes[number], 0, 1
        steps = range(t, min(t + chunk, len(episode)))
        for step in steps:
            reward += discount * episode.rewards[step]
            discount *= 0 if episode.terminated and step + 1 == len(episode) else GAMMA
        assert found["reward"][row] == pytest.approx(reward, abs=1e-5)
        assert found["discount"][row] == pytest.approx(discount)
        assert places(found["next_obs"][row]) == [number, min(steps.stop, len(episode.obs) - 1)]


def test_with_goals_a_backup_spans_one_to_three_chunks_and_matches_a_slow_loop(tmp_path):
    episodes = placed(4, longest=30)
    episodes = [dataclasses.replace(e, actions=e.actions[:, None] + 0.5) for e in episodes]
    found, spans = seen_by_flowq(episodes, tmp_path, chunk=2, goals=True), set()
    for row, (number, t) in enumerate(places(found["obs"])):
        episode = episodes[number]
        _, arrival = places(found["next_obs"][row])
        if arrival == len(episode.obs) - 1:
            continue
        spans.add(arrival - t)
        goal_number, goal_t = places(found["goal_obs"][row])
        expected = (0, GAMMA ** (arrival - t))
        if goal_number == number and t <= goal_t <= arrival:
            expected = (GAMMA ** max(goal_t - t - 1, 0), 0)
        assert (found["reward"][row], found["discount"][row]) == pytest.approx(expected)
    assert spans == {2, 3, 4, 5, 6}
