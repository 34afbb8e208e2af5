"""Policies that act in chunks."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import python, train

import offline_rl as orl
from offline_rl.connectors import FrameStack, PrevActionReward, RelativeActions, ScaleObs

FLOW = orl.Flow(width=16, blocks=1, euler_steps=3, batch_size=16)
CHAIN = [RelativeActions(), FrameStack(2, pad="first"), ScaleObs()]
RNG = np.random.default_rng(0)
OBS = RNG.normal(size=(12, 3, 3)).astype("f4")
# Three environments, which end at other places in their chunks.
DONE = np.zeros((12, 3), bool)
DONE[1, 0] = DONE[5, 1] = DONE[6, 0] = True
NOISE = RNG.normal(size=(12, 3, 5, 2)).astype("f4")


def logged(discrete=False):
    rng = np.random.default_rng(1)
    obs = rng.normal(size=(60, 3))
    actions = rng.integers(4, size=60) if discrete else obs[:, :2] + rng.normal(size=(60, 2))
    return orl.from_arrays(obs, actions, truncated=np.arange(60) % 10 == 9)


@pytest.fixture(params=["flow", "bc", "discrete", "lstm"])
def run(request, tmp_path):
    settings = {"chunk": 5, "play": 3, "connectors": CHAIN, "ema": 0.9}
    if request.param == "discrete":
        settings["connectors"] = [PrevActionReward(reward=False)]
    if request.param == "lstm":
        settings["model"] = orl.Model(hidden=(8,), memory="lstm", memory_size=4)
    algorithm = FLOW if request.param in ("flow", "lstm") else orl.BC(batch_size=16)
    train(algorithm, logged(request.param == "discrete"), tmp_path / "run", **settings)
    return tmp_path / "run"


def play(policy, rows=slice(None)):
    policy.reset()
    actions = []
    for obs, noise, done in zip(OBS, NOISE, DONE, strict=True):
        extras = {"noise": noise[rows]} if policy._actor.noise_spec else {}
        actions.append(policy.act(obs[rows], **extras))
        policy.reset(done[rows])
    return np.array(actions)


def test_each_environment_of_a_vector_acts_as_it_would_alone(run):
    policy = orl.load_policy(run)
    alone = np.stack([play(policy, row) for row in range(3)], 1)
    np.testing.assert_allclose(play(policy), alone, atol=1e-5)


def test_onnx_acts_the_same_across_chunk_boundaries_and_resets(run, tmp_path):
    inputs = orl.export(run, tmp_path / "policy.onnx")["inputs"]
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    state = {n: np.zeros((3, *s["shape"]), s["dtype"]) for n, s in inputs.items() if "state/" in n}
    assert {"state/queue/action", "state/queued"} <= set(state)
    actions = []
    for obs, noise, done in zip(OBS, NOISE, DONE, strict=True):
        given = {
            name: value for name, value in {"obs": obs, "noise": noise}.items() if name in inputs
        }
        action, *following = session.run(None, given | state)
        state = dict(zip(state, following, strict=True))
        for values in state.values():
            values[done] = 0
        actions.append(action)
    np.testing.assert_allclose(actions, play(orl.load_policy(run)), atol=1e-4)


def test_a_chunk_is_the_network_s_at_its_first_step_and_is_played_blind(tmp_path):
    policy = train(
        orl.BC(), logged(), tmp_path, chunk=5, play=3, connectors=[RelativeActions()]
    ).policy
    obs = 0.1 * OBS[:, 0]
    found = np.array([policy.act(row) for row in obs])
    with torch.no_grad():
        chunks = policy._actor.network({"obs": torch.from_numpy(obs[::3])}).mode().numpy()
    np.testing.assert_allclose(
        found, (chunks[:, :3] + obs[::3, None, :2]).reshape(-1, 2), atol=1e-5
    )


def test_a_new_process_samples_the_same_from_the_same_seed(tmp_path):
    policy = train(FLOW, logged(), tmp_path, chunk=5, play=3, connectors=CHAIN).policy
    code = """
        import json, sys, offline_rl as orl
        policy = orl.load_policy(sys.argv[1])
        policy.reset(seed=7)
        print([policy.act(obs).tolist() for obs in json.loads(sys.argv[2])])
    """
    elsewhere = json.loads(python(code, tmp_path, json.dumps(OBS[:, 0].tolist())).stdout)
    for seed in (7, 8):
        policy.reset(seed=seed)
        assert np.allclose([policy.act(obs) for obs in OBS[:, 0]], elsewhere) == (seed == 7)


def test_what_does_not_go_with_chunks_or_flows_says_so(tmp_path):
    rewarded = orl.from_arrays(OBS[:, 0], OBS[:, 1], np.ones(12))
    with pytest.raises(orl.UserError, match="IQL learns from single transitions"):
        train(orl.IQL(), rewarded, tmp_path / "a", chunk=4)
    with pytest.raises(orl.UserError, match="play is 8, so chunk must be at least that"):
        train(orl.BC(), rewarded, tmp_path / "b", chunk=4, play=8)
    with pytest.raises(orl.UserError, match="Flow needs continuous actions"):
        train(FLOW, logged(discrete=True), tmp_path / "c")
    train(orl.MARWIL(), rewarded, tmp_path / "e", chunk=2)
    with pytest.raises(orl.UserError, match=r"chunk\n +saved: 2\n +new: +3"):
        orl.train(data=rewarded, out=tmp_path / "e", resume=True, chunk=3)
