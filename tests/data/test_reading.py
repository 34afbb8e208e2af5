"""The reading is shown and tested against the data, and its advice works when followed."""

import json
import re
import shlex
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from helpers import json_lines

import offline_rl as orl

pytestmark = pytest.mark.filterwarnings("ignore::offline_rl.OfflineRLWarning")
RNG = np.random.default_rng(0)


def saved(folder, *lines):
    (folder / "a.csv").write_text("\n".join(lines))
    return folder / "a.csv"


def lengths(path, **options):
    return [len(episode) for episode in orl.read(path, **options).episodes()]


def warnings_of(path, **options):
    return " ".join(orl.inspect(orl.read(path, **options))["warnings"])


def decisions_of(path, **options):
    return " ".join(orl.inspect(orl.read(path, **options))["reading"]["decisions"])


@pytest.mark.parametrize("folder", ["awkward", "outsiders"])
def test_the_awkward_cases_are_all_right(shared, folder):
    command = [sys.executable, shared / "awkward/check.py", shared / folder]
    check = subprocess.run(command, capture_output=True)
    assert check.returncode == 0, check.stdout.decode()


def test_inspect_and_train_show_the_reading_and_the_run_saves_it(tmp_path, cli):
    file = saved(tmp_path, "Run 7", "eps_id,state,act,dones,mood", "0,1.5,up,0,a", "0,2.5,down,1,b")
    outputs = (
        cli("inspect", file)[1],
        cli("train", "bc", "--data", file, "--steps", 1, "--out", tmp_path / "run"),
    )
    for shown in map(str, outputs):
        assert "obs <- state" in shown and "action <- act (category)" in shown
        assert "not used: mood" in shown and "left out: line 1" in shown
        assert re.search("ends where .?'dones.?' is set; or where .?'eps_id.?' changes", shown)
    config = json.loads((tmp_path / "run" / "config.json").read_text())
    assert config["data"]["reading"]["roles"]["action"] == ["act"]


def rows(header, row, count=12):
    return [header, *(row(t) for t in range(count))]


# The file, a pattern for the flag to take from the message, and what inspect then finds.
ADVICE = {
    "an id": (
        rows("game_no,obs,action", lambda t: f"{t // 4},{t}.5,1"),
        r"--column episode_id=game_no",
        {"episodes": 3},
    ),
    "a flag": (
        rows("obs,action,game_over", lambda t: f"{t}.5,1,{t % 4 == 3}"),
        r"--column done=game_over",
        {"terminated": 3},
    ),
    "a second flag": (
        rows("obs,action,done,hit_time_limit", lambda t: f"{t}.5,1,{t == 11},{t == 3}"),
        r"--column truncated=hit_time_limit",
        {"terminated": 1, "truncated": 1},
    ),
    "workers": (
        rows("episode,worker,obs,action", lambda t: f"0,{'ab'[t % 2]},{t}.5,1"),
        r"--column env_id=worker",
        {"episodes": 2},
    ),
    "an index": (
        rows("step_no,obs,action", lambda t: f"{t % 4},{t}.5,1"),
        r"--column t=step_no",
        {"episodes": 3},
    ),
    "lost steps": (
        rows("episode,step,obs,action", lambda t: f"0,{t * t * 2},{t}.5,1"),
        r"--kind step=index",
        {"episodes": 12},
    ),
    "labels among numbers": (
        rows("t,obs,action", lambda t: f"{t},{t}.5,{t % 3 if t else 'skip'}"),
        r"--kind action=category",
        {"steps": 12},
    ),
    "an ambiguous date": (
        rows("episode,t,obs,action", lambda t: f"0,{t + 1:02d}/03/2024,{t}.5,1"),
        r"--kind \S+",
        {"episodes": 1, "steps": 12},
    ),
    "an ambiguous comma": (
        rows("t;obs;action;reward", lambda t: f"{t};1,{100 + t};1;2"),
        r"--decimal ,",
        {"steps": 12},
    ),
    "a missing value": (
        rows("t,obs,action", lambda t: f"{t},{'NA' if t == 5 else t / 2},1"),
        r"--fill mean",
        {"steps": 12, "episodes": 1},
    ),
    "an agent who serves": (
        rows("episode,agent,obs,action", lambda t: f"0,{'ab'[t // 6]},{t}.5,1"),
        r"--column unused=agent",
        {"episodes": 1},
    ),
    "another date": (
        rows("episode,order_date,obs,action", lambda t: f"0,2024-01-{20 - t:02d},{t}.5,1"),
        r"--newest-first",
        {"episodes": 1, "steps": 12},
    ),
    "an inverted flag": (
        rows("obs,action,not_done", lambda t: f"{t}.5,1,{t % 4 != 3}"),
        r"--column done=-not_done",
        {"episodes": 3, "terminated": 3},
    ),
    "clocks put back": (
        rows("episode,date,obs,action", lambda t: f"0,2024-10-27 02:{t % 6}{t // 6},{t}.5,1"),
        r"--column unused=date",
        {"episodes": 1},
    ),
    "late actions": (
        rows("episode,obs,action,reward", lambda t: f"{t // 4},{t}.5,{t % 4 * t / 7},{t % 4}"),
        r"--shift action=late --shift reward=late",
        {"steps": 9, "reward_sum": 18, "without_final_obs": 0},
    ),
}


@pytest.mark.parametrize("case", ADVICE)
def test_advice_works_when_followed(tmp_path, cli, case):
    lines, pattern, expected = ADVICE[case]
    file = saved(tmp_path, *lines)
    _, out, error = cli("inspect", file)
    flags = shlex.split(re.search(pattern, out + error)[0])
    found = json.loads(cli("inspect", file, "--json", *flags)[1])
    assert {name: found[name] for name in expected} == expected
    assert not found["warnings"]


def vector_log(steps=60):
    """Each step of two CartPoles, as a loop that does not know of autoreset logs them."""
    envs = gym.make_vec("CartPole-v1", 2, vectorization_mode="sync")
    obs, log = envs.reset(seed=0)[0], []
    for _ in range(steps):
        following, *outcome, _ = envs.step(np.ones(2, int))
        columns = obs, np.ones(2, int), following, *outcome
        names = "obs", "action", "next_obs", "reward", "terminated", "truncated"
        for env in range(2):
            log.append(
                {"env_id": env} | {n: c[env].tolist() for n, c in zip(names, columns, strict=True)}
            )
        obs = following
    return log


def test_the_false_step_across_a_reset_is_dropped_unless_kept(tmp_path):
    log = vector_log()
    file = json_lines(tmp_path / "a.json", log)
    found = orl.inspect(orl.read(file))
    assert found["steps"] == found["reward_sum"] == sum(row["reward"] for row in log) < len(log)
    assert "across a reset" in decisions_of(file)
    assert all(np.abs(episode.obs[0]).max() <= 0.05 for episode in orl.read(file).episodes())
    assert sum(lengths(file, suspect_rows="keep")) == len(log)


def test_without_next_obs_that_step_is_asked_about(tmp_path):
    log = [{name: row[name] for name in row if name != "next_obs"} for row in vector_log()]
    file = json_lines(tmp_path / "a.json", log)
    with pytest.raises(orl.DataError, match="--suspect-rows drop"):
        lengths(file)
    assert sum(lengths(file, suspect_rows="keep")) == len(log)
    assert sum(lengths(file, suspect_rows="drop")) == sum(row["reward"] for row in log)


@pytest.mark.parametrize("last_flag", [True, False])
def test_a_buffer_s_unfilled_rows_are_dropped(tmp_path, last_flag):
    obs, dones = np.zeros((10, 3)), np.zeros(10, bool)
    obs[:6], dones[[2, 5]] = RNG.normal(size=(6, 3)), [True, last_flag]
    np.savez(tmp_path / "a.npz", obs=obs, act=np.int64(obs[:, 0] != 0), dones=dones)
    assert "4 rows are blank" in decisions_of(tmp_path)
    assert lengths(tmp_path) == lengths(tmp_path, suspect_rows="drop") == [3, 3]
    assert sum(lengths(tmp_path, suspect_rows="keep")) == 10


def test_a_time_limit_cuts_unmarked_episodes_and_counts_from_each_end():
    ends = np.arange(15) == 5
    data = orl.from_arrays(np.arange(15), np.ones(15), terminated=ends, time_limit=4)
    found = [(e.id, e.obs[0], len(e), e.terminated, e.truncated) for e in data.episodes()]
    assert found == [
        (0, 0, 4, False, True),
        (1, 4, 2, True, False),
        (2, 6, 4, False, True),
        (3, 10, 4, False, True),
        (4, 14, 1, False, False),
    ]
    named = orl.from_arrays(np.arange(6), np.ones(6), episode_id=np.zeros(6), time_limit=4)
    assert "longer than the time limit" in orl.inspect(named)["warnings"][0]


@pytest.mark.parametrize(
    "form",
    [
        "2024-03-{:02d}",
        "{}.03.2024",
        "3/{}/2024",
        "{}-Mar-24",
        "202403{:02d}",
        "2024-03-{:02d} 09:00:00 UTC",
        "2024-03-01T10:{:02d}:00+01:00",
    ],
)
def test_dates_order_the_steps_unasked(tmp_path, form):
    days = [13, 2, 28, 9]
    file = saved(tmp_path, "episode,date,obs,action", *(f"a,{form.format(d)},{d},0" for d in days))
    (episode,) = orl.read(file).episodes()
    assert episode.obs.tolist() == sorted(days)


def test_steps_of_one_day_keep_their_order(tmp_path):
    lines = [f"a,2024-03-{day},{t},0" for t, day in enumerate([12, 12, 10, 10, 19])]
    (episode,) = orl.read(saved(tmp_path, "episode,date,obs,action", *lines)).episodes()
    assert episode.obs.tolist() == [2, 3, 0, 1, 4]


def test_a_loose_name_keeps_its_role_only_if_every_file_fits_it(tmp_path):
    (tmp_path / "1.csv").write_text("episode,obs,action,discount\n0,1,0,0\n0,2,0,0")
    (tmp_path / "2.csv").write_text("episode,obs,action,discount\n1,1,0,0.1\n1,2,0,0")
    assert lengths(tmp_path) == [2, 2]
    moving = [{"t": t, "agent": [t, 1.5], "obs": t, "action": 0} for t in range(3)]
    assert lengths(json_lines(tmp_path / "a.json", moving)) == [3]


@pytest.mark.parametrize("row", ["0,2,,", "0,2,,1"])
def test_a_missing_action_inside_an_episode_is_refused_or_skipped(tmp_path, row):
    file = saved(tmp_path, "episode,obs,action,reward", "0,1,0,1", row, "0,3,1,1", "0,4,1,1")
    with pytest.raises(orl.DataError, match="line 3, column 'action'"):
        lengths(file)
    assert lengths(file, skip_bad=True) == [1, 2]


def test_an_id_that_is_a_number_in_one_file_and_text_in_another_is_one_id(tmp_path):
    (tmp_path / "1.csv").write_text("episode,t,obs,action\n7,0,1,0")
    (tmp_path / "2.csv").write_text("episode,t,obs,action\n7,1,2,0\nx,0,3,0")
    assert [(e.id, len(e)) for e in orl.read(tmp_path).episodes()] == [("7", 2), ("x", 1)]


def test_a_side_file_is_left_out_but_a_damaged_log_is_not(tmp_path):
    saved(tmp_path, *rows("t,obs,action", lambda t: f"{t},1,0"))
    (tmp_path / "params.json").write_text('{"lr": 0.1}')
    (tmp_path / "plot.png").write_bytes(b"\x89PNG\0\0")
    (left_out,) = orl.inspect(orl.read(tmp_path))["reading"]["left_out"]
    assert "params.json" in left_out and "plot.png" in left_out
    (tmp_path / "b.json").write_text('{"t": 0, "obs": 1}')
    with pytest.raises(orl.DataError, match=r"b\.json.* 'action'"):
        lengths(tmp_path)


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [3, 1, 2, 0]])
def test_a_time_of_day_counts_only_with_its_date(tmp_path, order):
    moments = ["2024-01-01,09:00", "2024-01-01,23:30", "2024-01-02,00:10", "2024-01-02,17:00"]
    file = saved(
        tmp_path, "episode,date,time,obs,action", *(f"a,{moments[t]},{t},0" for t in order)
    )
    assert [episode.obs.tolist() for episode in orl.read(file).episodes()] == [[0, 1, 2, 3]]
    (episode,) = orl.read(file, columns={"label": "date"}).episodes()
    assert episode.obs.tolist() == order


@pytest.mark.parametrize("bounds", [{"episode_ends": [3, 7]}, {"traj_lengths": [3, 4]}])
def test_an_array_of_ends_or_lengths_marks_the_episodes(tmp_path, bounds):
    np.savez(tmp_path / "a.npz", state=np.arange(7), action=np.ones(7), **bounds)
    assert lengths(tmp_path) == [3, 4]


def test_records_with_an_end_inside_them_are_chunks_of_one_log(tmp_path):
    flags = [[0, 1, 0], [0, 1, 0], [0, 0, 1]]
    records = [{"obs": [[1], [2], [3]], "actions": [0] * 3, "dones": each} for each in flags]
    assert lengths(json_lines(tmp_path / "a.json", records)) == [2, 3, 4]


def test_numbered_arrays_with_numbered_rewards_are_episodes(tmp_path):
    shapes = {"obs": (4, 2), "actions": 4, "rewards": 4}
    arrays = {
        f"{name}_{n}": np.full(shape, n + 1) for name, shape in shapes.items() for n in range(3)
    }
    np.savez(tmp_path / "a.npz", **arrays)
    assert [episode.obs.tolist() for episode in orl.read(tmp_path).episodes()] == [
        [[n, n]] * 4 for n in (1, 2, 3)
    ]


def test_single_decisions_with_no_reward_are_no_false_steps():
    obs = np.random.default_rng(0).normal(size=(400, 2))
    rewards = 1.0 * (obs[:, 0] > 0.5)
    data = orl.from_arrays(obs, obs[:, 1], rewards, next_obs=obs, terminated=np.ones(400, bool))
    assert orl.inspect(data)["steps"] == 400
