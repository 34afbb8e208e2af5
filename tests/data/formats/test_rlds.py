import json

import numpy as np
import pytest
from helpers import assert_same_episodes, read, write_parquet, write_records

import offline_rl as orl
from offline_rl.data.formats.tfrecord import tf_example


def tensor(dtype, *shape):
    return {"tensor": {"shape": {"dimensions": shape}, "dtype": dtype, "encoding": "none"}}


def group(**features):
    return {"featuresDict": {"features": features}}


@pytest.mark.parametrize("container", ["tfrecord", "array_record", "parquet"])
def test_rlds_rows_are_one_more_than_steps(tmp_path, container):
    step = {
        "observation": tensor("float32", 2),
        "action": tensor("int64"),
        "reward": tensor("float32"),
        "is_first": tensor("bool"),
        "is_terminal": tensor("bool"),
    }
    steps = {"sequence": {"feature": {"featuresDict": {"features": step}}, "length": "-1"}}
    (tmp_path / "features.json").write_text(
        json.dumps(
            {"pythonClassName": "no.such.Module", "featuresDict": {"features": {"steps": steps}}}
        )
    )
    (tmp_path / "dataset_info.json").write_text(
        json.dumps({"splits": [{"name": "train", "shardLengths": ["1"]}]})
    )
    rows = {
        "observation": np.arange(6.0),
        "action": [1, 0, 9],
        "reward": [1.0, 2, 9],
        "is_first": [1, 0, 0],
        "is_terminal": [0, 0, 1],
    }
    example, shard = (
        {f"steps/{n}": np.array(v) for n, v in rows.items()},
        tmp_path / f"x-train.{container}-00000-of-00001",
    )
    if container == "tfrecord":
        write_records(shard, [example])
    elif container == "parquet":
        write_parquet(shard, [{"data": tf_example.serialize(example)}])
    else:
        writer = pytest.importorskip("array_record.python.array_record_module").ArrayRecordWriter(
            str(shard), "group_size:1"
        )
        writer.write(tf_example.serialize(example))
        writer.close()
    expected = orl.Episode(
        obs=np.arange(6.0).reshape(3, 2),
        actions=np.array([1, 0]),
        rewards=np.array([1, 2]),
        terminated=True,
    )
    assert read(tmp_path)[0].rewards.tolist() == [1, 2 + 9]
    assert read(tmp_path, suspect_rows="keep")[0].rewards.tolist() == [1, 2, 9]

    split = {"name": "train", "shardLengths": ["1"], "filepathTemplate": "{SPLIT}_{SHARD_INDEX}"}
    info = {"splits": [split], "fileFormat": container}
    (tmp_path / "dataset_info.json").write_text(json.dumps(info))
    shard.rename(tmp_path / "train_00000")
    assert_same_episodes(read(tmp_path, suspect_rows="drop"), [expected])


def test_an_episode_s_own_fields_and_a_step_s_sequence_are_extra_columns(tmp_path):
    step = {name: tensor("float32") for name in ("observation", "action", "is_first")}
    forces = {"sequence": {"feature": tensor("float32"), "length": 2}}
    described = group(
        steps={"sequence": {"feature": group(**step, forces=forces), "length": -1}},
        success=tensor("bool"),
        episode_metadata=group(file_path={"text": {}}),
    )
    (tmp_path / "features.json").write_text(json.dumps(described))
    (tmp_path / "dataset_info.json").write_text(json.dumps({"splits": [{"name": "train"}]}))
    steps = {f"steps/{name}": np.arange(3.0) for name in step}
    steps["steps/forces/ragged_flat_values"] = np.arange(6.0)
    records = [
        steps | {"success": np.array([number]), "episode_metadata/file_path": [b"lab/%d" % number]}
        for number in (0, 1)
    ]
    write_records(tmp_path / "x-train.tfrecord-00000-of-00001", records)
    failed, succeeded = read(tmp_path)
    assert failed.extras["forces"].tolist() == [[0, 1], [2, 3]]
    assert [each.extras["success"].tolist() for each in (failed, succeeded)] == [[0, 0], [1, 1]]
    assert list(succeeded.extras["episode_metadata/file_path"]) == ["lab/1"] * 2


def test_a_float_image_is_read_as_floats(shared):
    episode, *_ = read(shared.parent / "faults/rlds_last_reward_and_depth", suspect_rows="keep")
    assert episode.obs["depth"].dtype == np.float32 and (episode.obs["depth"] == 1.25).all()
