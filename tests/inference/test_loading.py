import numpy as np
import pytest
import torch
from helpers import (
    dataset,
    python,
    random_episodes,
    resume,
    train,
)

import offline_rl as orl


def test_own_code_is_asked_for_by_name_and_never_imported(cartpole, tmp_path):
    # No other test may define these names, since a namesake in this process would stand in.
    (tmp_path / "mine.py").write_text(
        "import torch\n"
        "def only_mine(obs): return 2 * obs\n"
        "class OnlyMine(torch.nn.Linear):\n"
        "    def __init__(self, width): super().__init__(4, width); self.width = width\n"
        "CONNECTORS, MODEL = [only_mine], OnlyMine(6)\n"
    )
    trained = python(
        "from offline_rl.cli.main import main; main()",
        "train",
        "bc",
        "--data",
        cartpole,
        "--out",
        "run",
        "--steps",
        2,
        "--code",
        "mine.py",
        cwd=tmp_path,
    )
    assert trained.returncode == 0, trained.stderr
    with pytest.raises(orl.UserError, match=r"connector function 'only_mine'.*--code FILE"):
        orl.load_policy(tmp_path / "run")
    assert orl.load_policy(tmp_path / "run", code=tmp_path / "mine.py").act(np.zeros(4)) in (0, 1)


def test_a_model_whose_arguments_cannot_be_saved_is_passed_in_again(tmp_path):
    def make():
        return torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Tanh())

    result = train(orl.BC(), dataset(random_episodes(0)), tmp_path, model=make())
    with pytest.raises(orl.UserError, match="pass it as model="):
        orl.load_policy(tmp_path)
    obs = np.random.default_rng(0).normal(size=(20, 3))
    assert list(orl.load_policy(tmp_path, model=make()).act(obs)) == list(result.policy.act(obs))


def test_a_saved_environment_never_imports_a_module(cartpole, tmp_path):
    train(orl.BC(), orl.read(cartpole), tmp_path, env="gymnasium.envs:CartPole-v1", eval_episodes=1)
    for use in (orl.evaluate, resume):
        with pytest.raises(orl.UserError, match="imports a module"):
            use(tmp_path)
