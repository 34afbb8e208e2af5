import numpy as np
from helpers import assert_same_episodes, random_episodes, read, step_rows, write_parquet

EPISODES = random_episodes(0, final=True)
ROWS = step_rows(EPISODES)


def test_any_schema_through_columns(tmp_path):
    names = {"obs": "x", "action": "u", "reward": "gain", "episode_id": "trial", "next_obs": "y"}
    write_parquet(
        tmp_path / "a.parquet", [{names.get(n, n): v for n, v in row.items()} for row in ROWS]
    )
    assert_same_episodes(read(tmp_path, columns=names), EPISODES)


def test_a_hook_turns_blocks_into_steps(tmp_path):
    write_parquet(tmp_path / "a.parquet", [{"text": "1 0"}, {"text": "2 1"}])

    def to_steps(table):
        numbers = np.array([text.split() for text in table["text"].to_pylist()], int)
        return {"obs": numbers[:, :1], "action": numbers[:, 1]}

    (episode,) = read(tmp_path, to_steps=to_steps)
    assert (episode.obs.tolist(), episode.actions.tolist()) == ([[1], [2]], [0, 1])
