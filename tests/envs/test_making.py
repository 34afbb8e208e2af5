import warnings

import pytest

import offline_rl as orl


def sticky(env):
    return env.unwrapped.ale.getFloat("repeat_action_probability")


@pytest.mark.parametrize("id", ["ale_py:ALE/Pong-v5", "ALE/Pong", "PongNoFrameskip?sticky=0"])
def test_every_name_of_a_game_gives_the_same_frames(id):
    with orl.make_env(id) as env:
        assert env.observation_space.shape == (84, 84)


def test_an_id_that_means_no_sticky_actions_has_none_unless_it_asks():
    assert sticky(orl.make_env("PongNoFrameskip-v4")) == 0
    assert sticky(orl.make_env("PongNoFrameskip-v4?sticky=0.25")) == 0.25
    with warnings.catch_warnings(action="error", category=orl.OfflineRLWarning):
        assert sticky(orl.make_env("PongNoFrameskip-v4?sticky=0")) == 0
