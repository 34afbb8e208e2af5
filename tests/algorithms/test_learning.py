"""Small tasks with known answers."""

import dataclasses
import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import assert_same_weights, step_rows, train, write_parquet

import offline_rl as orl
from offline_rl.connectors import ActionMask, PrevActionReward, StateColumns
from offline_rl.core import column_names
from offline_rl.envs.making import leaves

SMALL = orl.Model(hidden=(32, 32))
pytestmark = pytest.mark.filterwarnings("ignore:.*(time limit|look inverted)")


def cue_episode(rng, id_):
    """The answer is shown at step 0, and asked for at step 10."""
    obs, answer = np.zeros((11, 3), np.float32), int(rng.integers(2))
    obs[:, 2], obs[0, 0], obs[10, 1] = rng.normal(size=11), 2 * answer - 1, 1
    return orl.Episode(
        obs=obs,
        actions=np.array([0] * 10 + [answer]),
        rewards=np.zeros(11),
        terminated=True,
        id=id_,
    )


@pytest.mark.parametrize(
    ("memory", "lowest", "highest"), [("lstm", 0.95, 1), ("gru", 0.95, 1), (None, 0.4, 0.6)]
)
def test_only_a_memory_recalls_a_cue(tmp_path, memory, lowest, highest):
    rng = np.random.default_rng(0)
    rows = rng.permutation(step_rows([cue_episode(rng, id_) for id_ in range(300)]))
    data = orl.read(write_parquet(tmp_path / "rows.parquet", list(rows)))
    model = orl.Model(hidden=(16,), memory=memory, memory_size=16)
    policy = train(
        orl.BC(lr=1e-2, batch_size=32),
        data,
        tmp_path / "run",
        model=model,
        steps=200,
        connectors=[StateColumns()] * bool(memory),
    ).policy
    tests = [cue_episode(rng, 0) for _ in range(500)]
    for t in range(11):
        answers = policy.act(np.stack([episode.obs[t] for episode in tests]))
    assert lowest <= np.mean(answers == [episode.actions[10] for episode in tests]) <= highest


class Lock(gym.Env):
    """Five digits to copy. The reward, the number that are right, comes only at the end."""

    observation_space, action_space = spaces.Box(0, 9, (3,)), spaces.Discrete(2)

    def __init__(self, scale=1):
        self.scale = scale

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = self.right = 0
        return self._next(), {}

    def _next(self):
        self.digit = self.np_random.integers(2)
        return np.array([self.digit, self.t, self.right], np.float32)

    def step(self, action):
        self.t, self.right = self.t + 1, self.right + (action == self.digit)
        return self._next(), self.scale * self.right * (self.t == 5), self.t == 5, False, {}


def mostly_wrong(folder, scale, **options):
    return orl.record(
        lambda: Lock(scale),
        folder,
        policy=lambda obs: 1 - int(obs[0]),
        epsilon=0.7,
        steps=3000,
        **options,
    )


@pytest.mark.parametrize("scale", [1, 1000])
def test_marwil_beats_bc_on_mixed_data_with_delayed_rewards(tmp_path, scale):
    data = mostly_wrong(tmp_path / "data", scale)
    for seed, (algorithm, lowest, highest) in itertools.product(
        range(3), [(orl.MARWIL(), 4.5, 5), (orl.BC(), 0, 1)]
    ):
        result = train(
            algorithm,
            data,
            tmp_path / f"{seed}{lowest}",
            model=SMALL,
            steps=300,
            seed=seed,
            env=Lock,
        )
        assert lowest <= result.metrics["return_mean"] <= highest


def test_step_rows_and_episode_files_give_the_same_run(tmp_path):
    data = mostly_wrong(tmp_path / "episodes", 1)
    rows = np.random.default_rng(0).permutation(step_rows(data.episodes()))
    write_parquet(tmp_path / "rows" / "a.parquet", list(rows))
    for name in ("episodes", "rows"):
        train(orl.MARWIL(), orl.read(tmp_path / name), tmp_path / f"{name}-run", steps=20)
    assert_same_weights(tmp_path / "episodes-run", tmp_path / "rows-run")


@pytest.mark.parametrize(
    ("algorithm", "memory"),
    [
        (orl.MARWIL(advantage="td", lr=3e-3), None),
        (orl.MARWIL(advantage="td_on_returns", lr=3e-3), None),
        (orl.MARWIL(batch_size=64, lr=5e-3, decay_steps=500), "gru"),
    ],
)
def test_marwil_with_td_advantages_and_with_a_memory(tmp_path, algorithm, memory):
    model = dataclasses.replace(SMALL, memory=memory, memory_size=16)
    result = train(
        algorithm,
        mostly_wrong(tmp_path / "data", 1),
        tmp_path / "run",
        model=model,
        steps=algorithm.decay_steps or 300,
        env=Lock,
    )
    assert result.metrics["return_mean"] >= 4.5


def test_marwil_says_what_it_lacks_before_training(pong, tmp_path):
    with pytest.raises(orl.UserError, match="MARWIL needs rewards"):
        train(orl.MARWIL(), orl.from_arrays(np.zeros((4, 1)), [0, 1, 0, 1]), tmp_path / "a")
    with pytest.raises(orl.UserError, match="--advantage td"):
        train(orl.MARWIL(advantage="returns"), orl.read(pong / "transitions"), tmp_path / "b")
    result = train(orl.MARWIL(batch_size=8), orl.read(pong / "transitions"), tmp_path / "b")
    assert 0 < result.metrics["effective_sample_share"] <= 1


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize(
    ("algorithm", "solves"),
    [
        (orl.IQL(lr=3e-3, beta=10, target_rate=0.1), True),
        (orl.CQL(lr=3e-3, alpha=0.1, samples=2, target_rate=0.1), True),
        (orl.BC(), False),
    ],
)
def test_stitching(tmp_path, algorithm, solves, continuous):
    """The way to the goal is 0, 1, 2. Episodes from 0 give up at 1, and most give up at once."""
    logged = (
        [([0], [0], 0)] * 3
        + [([0, 1], [1, 0], 0)] * 2
        + [([1, 2], [1, 1], 1), ([2], [0], 0), ([2], [0], 0)]
    )
    states, actions = (
        np.concatenate([episode[part] for episode in logged] * 20) for part in (0, 1)
    )
    ends = np.concatenate([np.arange(len(s)) == len(s) - 1 for s, _, _ in logged] * 20)
    rewards = ends * np.concatenate([[r] * len(s) for s, _, r in logged] * 20)
    if continuous:
        actions = (actions - 0.5 + np.random.default_rng(0).normal(0, 0.1, len(actions)))[:, None]
    data = orl.from_arrays(np.eye(3)[states], actions, rewards, terminated=ends)
    for seed in range(3):
        settings = {"model": orl.Model(hidden=(32,)), "steps": 300, "seed": seed}
        policy = train(
            dataclasses.replace(algorithm, batch_size=64), data, tmp_path / str(seed), **settings
        ).policy
        assert (policy.act(np.eye(3)) > 0).all() == solves


@pytest.mark.parametrize(
    ("space", "expert"),
    [
        (spaces.Discrete(3, start=-1), lambda x: int(np.sign(x[0]))),
        (spaces.Box(-3, 5, (2,)), lambda x: 2 * x + 1),
        (spaces.MultiDiscrete([2, 5]), lambda x: (x > 0) * [1, 4]),
        (spaces.MultiBinary(2), lambda x: x > 0),
        (
            spaces.Dict(grip=spaces.Discrete(2), move=spaces.Box(-1, 1, (2,))),
            lambda x: {"grip": int(x[0] > 0), "move": x},
        ),
        (
            spaces.Tuple([spaces.Box(-1, 1, ()), spaces.Discrete(2)]),
            lambda x: (x[0], int(x[1] > 0)),
        ),
    ],
)
def test_bc_clones_every_kind_of_action_from_nested_observations(tmp_path, space, expert):
    class Signs(gym.Env):
        observation_space = spaces.Dict(
            x=spaces.Box(-1, 1, (1,)),
            rest=spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1, (2, 2))]),
        )
        action_space = space

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            x, y = self.np_random.integers(2, size=2)
            return {"x": np.float32([2 * x - 1]), "rest": (y, np.ones((2, 2), np.float32))}, {}

        def step(self, action):
            assert space.contains(
                column_names.nest(
                    "a", {n: np.asarray(v) for n, v in column_names.flatten("a", action).items()}
                )
            )
            return self.reset()[0], 0, True, False, {}

    def policy(obs):
        return expert(np.array([obs["x"][0], 2 * obs["rest"][0] - 1]))

    data = orl.record(Signs, tmp_path / "data", policy=policy, steps=200)
    clone = train(
        orl.BC(lr=1e-2, batch_size=32, decay_steps=200),
        data,
        tmp_path / "run",
        steps=200,
        env=Signs,
    ).policy
    for seed in range(8):
        obs, _ = Signs().reset(seed=seed)
        found, wanted = (
            column_names.flatten("action", clone.act(obs)),
            column_names.flatten("action", policy(obs)),
        )
        for name, leaf in leaves("action", space).items():
            assert np.shape(found[name]) == leaf.shape
            np.testing.assert_allclose(found[name], wanted[name], atol=0.1)


@pytest.mark.parametrize("where", ["column", "observation", "named"])
def test_masks_apply_in_the_loss_and_in_acting(tmp_path, where):
    actions = np.random.default_rng(0).integers(3, size=60)
    masks, obs = np.eye(4, dtype=np.int8)[actions], np.zeros((60, 1))
    if where == "observation":
        data = orl.from_arrays({"x": obs, "action_mask": masks}, actions)
    else:
        data = orl.from_arrays(
            obs, actions, extras={"action_mask" if where == "column" else "legal": masks}
        )
    result = train(orl.BC(), data, tmp_path, connectors=[ActionMask("legal")] * (where == "named"))
    assert result.metrics["loss"] == 0
    for greedy in (True, False):
        given = {
            "column": {"action_mask": np.eye(4)},
            "named": {"legal": np.eye(4)},
            "observation": {},
        }[where]
        observed = obs[:4] if given else {"x": obs[:4], "action_mask": np.eye(4)}
        assert list(result.policy.act(observed, greedy=greedy, **given)) == [0, 1, 2, 3]


def test_a_mask_that_forbids_the_logged_action_is_refused(tmp_path):
    data = orl.from_arrays(
        np.zeros((2, 1)), [0, 1], extras={"action_mask": np.array([[1, 0], [1, 0]])}
    )
    with pytest.raises(orl.DataError, match=r"index 1.*forbids"):
        train(orl.BC(), data, tmp_path)


def test_the_previous_action_reaches_the_model_and_reset_clears_it_for_each_environment(tmp_path):
    data = orl.from_arrays(
        np.zeros((60, 1)), np.tile([1, 2, 0], 20), np.zeros(60), terminated=np.arange(60) % 6 == 5
    )
    policy = train(
        orl.BC(lr=3e-2), data, tmp_path, connectors=[PrevActionReward()], steps=60
    ).policy
    obs, reward = np.zeros((2, 1)), np.zeros(2)
    assert list(policy.act(obs)) == [1, 1]
    policy.reset([True, False])
    assert list(policy.act(obs, reward=reward)) == [1, 2]
    with pytest.raises(orl.UserError, match=r"act\(obs, reward="):
        policy.act(obs)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_cnn_reads_motion_from_stacked_frames(tmp_path, precision):
    rng = np.random.default_rng(0)
    moves = rng.integers(2, size=600)
    frames = np.zeros((600, 10, 10), np.uint8)
    frames[np.arange(600), :, np.cumsum(2 * moves - 1) % 10] = 255
    data = orl.from_arrays(frames, moves, terminated=np.arange(600) % 60 == 59)
    model = orl.Model(convs=((8, 3, 1),), hidden=())
    assert (
        train(
            orl.BC(lr=3e-3, batch_size=32),
            data,
            tmp_path,
            model=model,
            steps=100,
            precision=precision,
        ).metrics["val_accuracy"]
        > 0.95
    )


def test_a_user_s_own_algorithm_gets_an_extra_column(tmp_path):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Weighted(orl.Algorithm):
        def needs(self):
            return {"columns": ["trust"]}

        def loss(self, nets, batch, step):
            return {"loss": -batch["trust"] * nets["policy"](batch).log_prob(batch["action"])}

    data = orl.from_arrays(
        np.zeros((4, 1)), [0, 0, 0, 1], extras={"trust": torch.tensor([0.0, 0, 0, 1])}
    )
    assert train(Weighted(lr=0.1), data, tmp_path, steps=20).policy.act([0]) == 1
