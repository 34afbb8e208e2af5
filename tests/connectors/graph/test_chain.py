import dataclasses

import numpy as np
import pytest
import torch
from helpers import dataset, joined, random_episodes, train

import offline_rl as orl
from offline_rl import connectors as c
from offline_rl.inference.actor import zeros


def halve(obs):
    return obs / 2


def custom(offsets=0, reads=None, base=c.Connector, call=lambda self, x, *rest: x.flatten(1)):
    members = {"offsets": offsets, "__call__": call, **({"reads": reads} if reads else {})}
    return type("Mine", (base,), members)()


@pytest.mark.parametrize(
    ("chain", "message"),
    [
        (
            [c.FrameStack(4), c.DecodePNG()],
            r"Stage 1 \(FrameStack\) needs 'obs' as an array but found PNG.*Put DecodePNG before",
        ),
        ([], "Put DecodePNG in the chain"),
        ([c.DecodePNG, c.FrameStack(4)], r"Write DecodePNG\(\)"),
        ([c.DecodePNG(), custom((0, 1))], r"Stage 2 \(Mine\).*the future"),
        ([c.DecodePNG(), custom(reads={"obs": 0, "action": 0})], "not yet known"),
        (
            [c.DecodePNG(), c.ReturnsToGo(), custom(reads={"obs": 0, "returns": 0})],
            "does not run when acting",
        ),
        (
            [
                c.DecodePNG(),
                custom(base=c.Augmentation, call=lambda self, x, r: x),
                c.FrameStack(4),
            ],
            "put it before Stage 2",
        ),
        ([c.DecodePNG(), c.NormalizeObs(column="speed")], "reads 'speed', which the data lacks"),
        ([c.DecodePNG(), lambda obs: obs.sum()], "a row for each"),
        ([c.DecodePNG(), lambda obs: obs.astype(float)], "cpu_only = True"),
    ],
)
def test_a_wrong_chain_fails_when_it_is_built(pong, chain, message):
    with pytest.raises(orl.UserError, match=message):
        orl.batches(orl.read(pong / "episodes"), connectors=chain)


@pytest.mark.parametrize(
    "options",
    [
        {"connectors": [c.DecodePNG(), c.FrameStack(5)]},
        {"connectors": [c.DecodePNG(), c.ReturnsToGo()]},
        {"seq_len": 4},
        {"n_step": 2},
    ],
)
def test_transitions_refuse_what_needs_a_time_order(pong, options):
    with pytest.raises(orl.UserError, match="no time order"):
        orl.batches(orl.read(pong / "transitions"), **options)


@pytest.mark.parametrize("middle", [[], [c.Resize(64)], [lambda obs: obs.float() + 1]])
def test_one_chain_gives_the_same_samples_from_both_atari_layouts(pong, middle):
    def samples(layout):
        batch = joined(
            orl.batches(
                orl.read(pong / layout), connectors=[c.DecodePNG(), *middle, c.FrameStack(4)]
            )
        )
        return sorted(zip(map(bytes, batch["obs"]), batch["action"], strict=True))

    assert samples("episodes") == samples("transitions")


@pytest.mark.parametrize("shape", [(3,), (12, 12), (12, 12, 3)])
def test_training_inputs_equal_what_the_policy_computes_when_acting(tmp_path, shape):
    episodes = random_episodes(0, shape=shape)
    chain = [
        *[c.Resize(9)] * (len(shape) > 1),
        c.NormalizeObs(),
        c.FrameStack(3),
        halve,
        c.FrameStack(2),
        c.ClipReward(),
        c.PrevActionReward(),
    ]
    batch = joined(orl.batches(dataset(episodes), connectors=chain))
    train(orl.BC(), dataset(episodes), tmp_path, connectors=chain, steps=1)
    policy = orl.load_policy(tmp_path)
    for episode in episodes:
        state = zeros(policy._actor.state_specs, 1)
        for t, action in enumerate(episode.actions):
            inputs, _ = policy._tensors(policy._inputs, episode.obs[t], episode.rewards[t - 1], {})
            seen, state = policy._actor.model_inputs(inputs, state)
            state = policy._actor.remember({"action": torch.tensor([action])}, state)
            assert set(seen) == {"obs", "prev_action", "prev_reward"}
            for name, value in seen.items():
                np.testing.assert_array_equal(value, batch[name][batch["action"] == action])


def test_padding_is_zero_at_each_stage_s_input():
    data = orl.from_arrays([[1.0], [3.0]], [0, 1])
    before, after = (
        joined(orl.batches(data, connectors=chain))
        for chain in ([c.NormalizeObs(), c.FrameStack(2)], [c.FrameStack(2), lambda obs: obs - 2])
    )
    assert sorted(before["obs"].tolist()) == [[-1, 1], [0, -1]]
    assert sorted(after["obs"].tolist()) == [[-2, -1], [-1, 1]]


def test_augmentations_are_fresh_each_pass_and_absent_in_acting(tmp_path):
    @dataclasses.dataclass(frozen=True)
    class Jitter(c.Augmentation):
        def __call__(self, obs, random):
            return obs + random

    data = orl.from_arrays(np.zeros((4, 1)), [0, 1, 0, 1])
    first, again = (
        joined(orl.batches(data, connectors=[Jitter()], epochs=3))["obs"] for _ in range(2)
    )
    assert len(set(first.ravel())) == 12 and (first == again).all()
    policy = train(orl.BC(), data, tmp_path, connectors=[Jitter()]).policy
    assert "Jitter" not in repr(policy)


def test_a_lambda_cannot_be_saved_and_says_so_before_training(tmp_path):
    with pytest.raises(orl.UserError, match="Write it with `def`"):
        train(orl.BC(), dataset(random_episodes(0)), tmp_path, connectors=[lambda obs: obs])


def test_stored_columns_named_like_model_inputs_do_not_reach_the_model(tmp_path):
    extras = {"prev_action": [0, 0, 1, 0], "state_in": np.ones((4, 3))}
    data = orl.from_arrays(np.zeros((4, 1)), [0, 1, 0, 1], extras=extras)
    assert list(next(data.episodes()).extras) == ["extra_prev_action", "extra_state_in"]
    assert train(orl.BC(), data, tmp_path, model="gru", steps=1).policy.act([0]) in (0, 1)
