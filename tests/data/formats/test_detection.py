from helpers import assert_same_episodes, random_episodes, read, step_rows, write_parquet

import offline_rl as orl

EPISODES = random_episodes(0, final=True)
ROWS = step_rows(EPISODES)


def test_markers_hidden_files_and_a_readme_are_ignored(tmp_path):
    write_parquet(tmp_path / "part-0.parquet", ROWS)
    for name in ("_SUCCESS", ".part-0.parquet.crc", "README.md", "README"):
        (tmp_path / name).write_text("not data")
    assert_same_episodes(read(tmp_path), EPISODES)


def test_side_files_get_one_line(tmp_path):
    for number in range(6):
        (tmp_path / str(number)).mkdir()
        (tmp_path / f"{number}/log.csv").write_text(f"obs,action,done\n{number},0,1")
        (tmp_path / f"{number}/manifest.json").write_text('["obs", "action"]')
    found = orl.inspect(orl.read(tmp_path))
    (left_out,) = found["reading"]["left_out"]
    assert (found["episodes"], found["warnings"]) == (6, []) and "manifest.json" in left_out
