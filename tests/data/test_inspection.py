import numpy as np
import pytest
from helpers import json_lines, random_episodes, step_rows

import offline_rl as orl
from offline_rl.data.report import cameras

ROWS = step_rows(random_episodes(0, final=True))
pytestmark = pytest.mark.filterwarnings("ignore::offline_rl.OfflineRLWarning")


@pytest.mark.parametrize(
    ("change", "finding"),
    [
        ({"reward": float("nan")}, r"line 3 .*'reward' holds NaN"),
        ({"obs": [float("inf"), 0, 0]}, r"line 3 .*'obs' holds NaN or infinity"),
        ({"next_obs": [0.0, 0, 0]}, r"line 4: the next_obs of the step before is not this obs"),
    ],
)
def test_inspect_gives_the_place_of_a_finding(tmp_path, change, finding):
    import re

    path = json_lines(tmp_path / "a.json", [*ROWS[:2], ROWS[2] | change, *ROWS[3:]])
    assert re.search(finding, "\n".join(orl.inspect(orl.read(path))["warnings"]))


def test_inspect_finds_inverted_flags_and_actions_outside_the_space():
    data = orl.from_arrays(np.zeros((20, 4)), np.arange(20) % 3, terminated=np.arange(20) % 10 != 9)
    found = "\n".join(orl.inspect(data, env="CartPole-v1")["warnings"])
    assert (
        "--column terminated=-terminated" in found
        and "index 2" in found
        and "outside the action space" in found
    )


def test_a_report_is_self_contained_and_keeps_text_as_text(tmp_path, cli):
    rows = [
        {"obs": np.full((8, 8), t, np.uint8).tolist(), "action": 0, "<script>": 1} for t in range(3)
    ]
    cli("inspect", json_lines(tmp_path / "<b>.json", rows), "--report", tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert "&lt;script&gt;" in page and "<script" not in page and "<b>" not in page
    assert page.count("src=") == page.count('src="data:image/png') > 0


def test_a_camera_with_an_alpha_channel_is_shown_in_colour():
    frame = np.tile(np.uint8([10, 20, 30, 255]), (8, 8, 1))
    assert cameras._as_shown(frame)[0, 0].tolist() == [10, 20, 30]
