import numpy as np
import pytest
from helpers import train

import offline_rl as orl


def test_a_wrong_observation_is_refused(cartpole, tmp_path):
    with pytest.raises(orl.UserError, match=r"shape \[4\], or a batch of those, but got \[8\]"):
        train(orl.BC(), orl.read(cartpole), tmp_path).policy.act(np.zeros(8))


def test_a_policy_does_not_act_on_nan(policy):
    with pytest.raises(orl.UserError, match="NaN"):
        policy.act([np.nan, 0])


def test_a_keyword_that_act_does_not_use_is_refused(policy):
    with pytest.raises(orl.UserError, match=r"takes no deterministic=.* greedy="):
        policy.act([0, 0], deterministic=False)
