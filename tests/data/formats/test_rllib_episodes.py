import msgpack
import numpy as np
from helpers import assert_same_episodes, random_episodes, read, write_parquet

EPISODES = random_episodes(0, final=True)


def test_rllib_episode_chunks_drop_their_lookback(tmp_path):
    def array(value):
        value = np.asarray(value)
        return {
            b"nd": bool(value.ndim),
            b"type": value.dtype.str,
            b"shape": value.shape,
            b"data": value.tobytes(),
        }

    def chunk(start, stop):
        back = min(start, 1)
        series = {
            "observations": episode.obs[start - back : stop + 1],
            "actions": episode.actions[start - back : stop],
            "rewards": episode.rewards[start - back : stop],
        }
        state = {
            name: {"data": list(map(array, rows)), "lookback": back}
            for name, rows in series.items()
        }
        ends = {
            "is_terminated": array(stop == len(episode) and episode.terminated),
            "is_truncated": array(stop == len(episode) and episode.truncated),
        }
        return {"item": msgpack.packb(state | ends | {"id_": "abc", "t_started": start})}

    episode = max(EPISODES, key=len)
    write_parquet(tmp_path / "a.parquet", [chunk(3, len(episode)), chunk(0, 3)])
    assert_same_episodes(read(tmp_path), [episode], ids=False)
