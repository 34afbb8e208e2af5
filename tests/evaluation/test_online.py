import json
import shutil

import numpy as np
import pytest
from helpers import train
from PIL import Image

import offline_rl as orl


def test_a_copied_run_evaluates_and_films_with_no_data_at_hand(cartpole, tmp_path, cli):
    shutil.copytree(cartpole, tmp_path / "data")
    train(orl.BC(), orl.read(tmp_path / "data"), tmp_path / "run")
    shutil.rmtree(tmp_path / "data")
    run = shutil.move(tmp_path / "run", tmp_path / "elsewhere")
    command = "evaluate", run, "--env", "CartPole-v1", "--episodes", 20, "--json"
    greedy = json.loads(cli(*command, "--video", tmp_path / "play.gif")[1])
    assert len(greedy["returns"]) == 20 and greedy["return_std"] == pytest.approx(
        np.std(greedy["returns"])
    )
    assert Image.open(tmp_path / "play.gif").n_frames > 1
    assert (
        json.loads(cli(*command, "--sampled", "--video", tmp_path / "play.mp4")[1])["returns"]
        != greedy["returns"]
    )
    assert b"ftyp" in (tmp_path / "play.mp4").read_bytes()[:12]
    assert "The policy gives action: Discrete(2)" in cli("evaluate", run, "--env", "Pendulum-v1")[2]


def test_an_atari_player_that_never_presses_fire_does_not_idle_for_long():
    result = orl.evaluate(lambda obs: 0, "ALE/Breakout-v5", episodes=1)
    assert result["lengths"][0] < 3000


def test_random_play_keeps_to_the_action_mask():
    # A pick-up or a drop-off that is not allowed costs 10, and any other step 1.
    assert orl.evaluate("random", "Taxi", episodes=3)["return_mean"] > -400


@pytest.mark.parametrize(("env", "action"), [("CartPole-v1", 0.9), ("Pendulum-v1", [np.nan])])
def test_a_function_s_action_is_not_rounded_or_passed_on_as_nan(env, action):
    with pytest.raises(orl.UserError, match="The function gave"):
        orl.evaluate(lambda obs: action, env, episodes=1)
