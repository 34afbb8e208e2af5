"""`policy.values` and `predict --values` give expected returns in the units of the log."""

import numpy as np
import pandas as pd
import pytest
from helpers import train

import offline_rl as orl


@pytest.fixture(scope="module")
def offers():
    """A gift earns 100 times the customer's number more than no offer, which earns 500."""
    rng = np.random.default_rng(0)
    number, is_gift = rng.uniform(-1, 1, 3000), rng.random(3000) < 0.3
    offer = np.where(is_gift, "gift", "none")
    return pd.DataFrame(
        {"obs": number, "action": offer, "reward": 500 + 100 * number * is_gift, "done": 1}
    )


@pytest.mark.parametrize("algorithm", [orl.IQL, orl.CQL])
def test_each_action_s_value_gives_the_uplift(algorithm, offers, tmp_path, cli):
    settings = algorithm(lr=3e-3, decay_steps=700)
    train(settings, orl.read(offers), tmp_path / "run", steps=700)
    policy = orl.load_policy(tmp_path / "run")
    values = policy.values(np.array([-0.5, 0.5]))
    np.testing.assert_allclose(values, [[450, 500], [550, 500]], atol=15)
    np.testing.assert_allclose(policy.values(0.5), values[1], rtol=1e-5)

    pd.DataFrame({"obs": [-0.5, 0.5]}).to_csv(tmp_path / "new.csv", index=False)
    files = ["--data", tmp_path / "new.csv", "--out", tmp_path / "out.csv"]
    assert cli("predict", tmp_path / "run", *files, "--values")[0] == 0
    written = pd.read_csv(tmp_path / "out.csv")[["value_gift", "value_none"]]
    np.testing.assert_allclose(written, values, rtol=1e-5)


@pytest.mark.parametrize("algorithm", [orl.MARWIL, orl.IQL, orl.TD3BC])
def test_continuous_actions_give_the_state_s_value(algorithm, tmp_path):
    rng = np.random.default_rng(0)
    obs, actions = rng.uniform(-1, 1, (2, 2000, 1))
    data = orl.from_arrays(obs, actions, 20 + 10 * obs[:, 0], terminated=np.ones(2000, bool))
    policy = train(algorithm(lr=0.01, decay_steps=400), data, tmp_path, steps=400).policy
    np.testing.assert_allclose(policy.values([[-0.5], [0.5]]), [15, 25], atol=1.5)


def test_a_policy_with_no_critic_says_which_have_one(offers, tmp_path):
    with pytest.raises(orl.UserError, match="IQL"):
        train(orl.BC(), orl.read(offers), tmp_path).policy.values(0.5)
