from helpers import assert_same_episodes, random_episodes, read, step_rows, write_parquet

EPISODES = random_episodes(0, final=True)
ROWS = step_rows(EPISODES)


def test_markers_hidden_files_and_a_readme_are_ignored(tmp_path):
    write_parquet(tmp_path / "part-0.parquet", ROWS)
    for name in ("_SUCCESS", ".part-0.parquet.crc", "README.md", "README"):
        (tmp_path / name).write_text("not data")
    assert_same_episodes(read(tmp_path), EPISODES)
