import numpy as np
import onnxruntime
import pytest
import torch
from helpers import dataset, random_episodes, train

import offline_rl as orl
from offline_rl import connectors as c


def squash(obs):
    return obs.tanh()


def with_numpy(obs):
    return np.tanh(np.asarray(obs))


def branching(obs):
    return obs if obs.sum() > 0 else -obs


CASES = {
    "mlp": ((3,), [c.NormalizeObs(), squash], orl.Model(hidden=(8,))),
    "cnn": (
        (12, 12),
        [c.Resize(9), c.FrameStack(4), c.NormalizeObs()],
        orl.Model(convs=((4, 3, 2),), hidden=(8,)),
    ),
    "lstm": (
        (3,),
        [c.NormalizeObs(), c.FrameStack(2), c.PrevActionReward()],
        orl.Model(hidden=(8,), memory="lstm", memory_size=8),
    ),
}


@pytest.mark.parametrize(
    ("kind", "continuous", "format"),
    [
        *((k, f, "onnx") for k in CASES for f in (False, True)),
        ("cnn", False, "pt2"),
        ("lstm", True, "pt2"),
    ],
)
def test_an_export_acts_as_the_policy_does_over_whole_episodes(tmp_path, kind, continuous, format):
    (shape, chain, model), rng = CASES[kind], np.random.default_rng(0)
    episodes = random_episodes(0, count=20, shape=shape)
    episodes = [
        orl.Episode(
            **vars(e) | {"actions": rng.uniform(3, 9, (len(e), 2)) if continuous else e.actions % 4}
        )
        for e in episodes
    ]
    train(
        orl.BC(lr=0.03, batch_size=32),
        dataset(episodes),
        tmp_path / "run",
        connectors=chain + [c.ScaleActions()] * continuous,
        model=model,
        steps=40,
    )
    file = tmp_path / f"policy.{format}"
    signature, policy = orl.export(tmp_path / "run", file), orl.load_policy(tmp_path / "run")
    runtime = (
        onnxruntime.InferenceSession(file) if format == "onnx" else torch.export.load(file).module()
    )

    def run(inputs):
        if format == "onnx":
            return runtime.run(None, inputs)
        return [
            output.detach().numpy() for output in runtime(*map(torch.from_numpy, inputs.values()))
        ]

    taken = set()
    for count in (1, 5):
        policy.reset()
        inputs = {
            n: np.zeros((count, *spec["shape"]), spec["dtype"])
            for n, spec in signature["inputs"].items()
        }
        all_obs = np.concatenate([episode.obs for episode in episodes])
        for t in range(20):
            obs, reward = all_obs[t * count :][:count], rng.normal(size=count).astype(np.float32)
            inputs |= {"obs": obs} | ({"reward": reward} if "reward" in inputs else {})
            outputs = dict(zip(signature["outputs"], run(inputs), strict=True))
            np.testing.assert_allclose(outputs["action"], policy.act(obs, reward=reward), atol=1e-4)
            inputs |= {
                name.removeprefix("next_"): v for name, v in outputs.items() if name != "action"
            }
            taken |= set(outputs["action"].ravel())
    assert len(taken) > 1 and (not continuous or 3 <= min(taken) <= max(taken) <= 9)


def test_an_onnxscript_that_resizes_wrongly_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("onnxscript.__version__", "0.6.2")
    shape, chain, model = CASES["cnn"]
    data = dataset(random_episodes(0, shape=shape))
    policy = train(orl.BC(), data, tmp_path / "run", connectors=chain, model=model).policy
    with pytest.raises(orl.UserError, match=r"Stage 1 \(Resize.* wrong pixels.*onnxscript>=0.7.1"):
        orl.export(policy, tmp_path / "policy.onnx")


@pytest.mark.parametrize("stage", [with_numpy, branching])
def test_a_connector_that_cannot_be_exported_is_named(tmp_path, stage):
    policy = train(
        orl.BC(), dataset(random_episodes(0)), tmp_path / "run", connectors=[squash, stage]
    ).policy
    with pytest.raises(orl.UserError, match=rf"Stage 2 \({stage.__name__}\) cannot be exported"):
        orl.export(policy, tmp_path / "policy.pt2")
