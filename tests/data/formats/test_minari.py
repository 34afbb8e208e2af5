import json

import h5py
import numpy as np
import pyarrow as pa
import pytest
from helpers import assert_same_episodes, random_episodes, read

import offline_rl as orl

EPISODES = random_episodes(0, final=True)


@pytest.mark.parametrize("storage", ["hdf5", "arrow"])
def test_minari(tmp_path, storage):
    folder = tmp_path / "data"
    folder.mkdir()
    box = {"type": "Box", "dtype": "float32", "shape": [3], "low": [-9] * 3, "high": [9] * 3}
    spaces = {
        "observation_space": json.dumps(box),
        "action_space": json.dumps({"type": "Discrete", "n": 99, "start": 0, "dtype": "int64"}),
    }
    (folder / "metadata.json").write_text(
        json.dumps({"data_format": storage, "total_episodes": len(EPISODES), **spaces})
    )
    for episode in EPISODES:
        last = np.arange(len(episode)) == len(episode) - 1
        series = {
            "actions": episode.actions,
            "rewards": episode.rewards,
            "terminations": last & episode.terminated,
            "truncations": last & episode.truncated,
        }
        if storage == "hdf5":
            with h5py.File(folder / "main_data.hdf5", "a") as file:
                file.create_group(f"episode_{episode.id}").update(
                    series | {"observations": episode.obs}
                )
            continue
        padded = {name: np.append(values, values.dtype.type(0)) for name, values in series.items()}
        table = pa.table(
            padded | {"observations": pa.FixedSizeListArray.from_arrays(episode.obs.ravel(), 3)}
        )
        (folder / str(episode.id)).mkdir()
        with pa.ipc.new_file(folder / str(episode.id) / "part-0.arrow", table.schema) as writer:
            writer.write_table(table)
    assert_same_episodes(read(tmp_path), EPISODES)
    assert orl.inspect(orl.read(tmp_path))["spaces"]["action"] == "Discrete(99)"


def test_a_key_that_looks_like_a_tuple_s_part_keeps_its_name(tmp_path):
    box = {"type": "Box", "dtype": "float32", "shape": [1], "low": [-9], "high": [9]}
    parts = {"left_index_tip": box, "pair": {"type": "Tuple", "subspaces": [box, box]}}
    metadata = {
        "data_format": "hdf5",
        "total_episodes": 1,
        "observation_space": json.dumps({"type": "Dict", "subspaces": parts}),
        "action_space": json.dumps(box),
    }
    (tmp_path / "metadata.json").write_text(json.dumps(metadata))
    with h5py.File(tmp_path / "main_data.hdf5", "w") as file:
        group = file.create_group("episode_0")
        group.update(actions=[[0.5]], rewards=[1], terminations=[True], truncations=[False])
        for value, name in enumerate(["left_index_tip", "pair/_index_0", "pair/_index_1"]):
            group[f"observations/{name}"] = np.full((2, 1), value, np.float32)
    (episode,) = read(tmp_path)
    assert episode.obs["left_index_tip"].tolist() == [[0], [0]]
    assert [part[0, 0] for part in episode.obs["pair"]] == [1, 2]
