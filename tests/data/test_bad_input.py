import base64
import json
import os
import pickle
import struct
import zlib

import imagecodecs
import lz4.frame
import numpy as np
import pytest
from helpers import dataset, json_lines, random_episodes, step_rows, write_parquet

import offline_rl as orl
from offline_rl.data.formats.tfrecord import framing, tf_example

ROWS = step_rows(random_episodes(0, final=True))
PNG = imagecodecs.png_encode(np.arange(64, dtype=np.uint8).reshape(8, 8))
pytestmark = pytest.mark.filterwarnings("ignore::offline_rl.OfflineRLWarning")


def shard(path, frames=(PNG, PNG, PNG)):
    with path.open("wb") as stream:
        for number, frame in enumerate(frames):
            example = {
                "observations": [PNG, frame],
                "actions": np.array([0, 1]),
                "discounts": np.array([1.0, 0]),
                "episode_id": number,
            }
            framing.write(stream, tf_example.serialize(example))
    return path


def refusal(cli, *arguments):
    code, out, error = cli(*arguments)
    assert (code, error.count("Error:"), "Traceback" in error) == (2, 1, False), (out, error)
    return error


def test_a_cut_off_file(tmp_path, cli):
    files = (
        json_lines(tmp_path / "a.json", ROWS[:3]),
        shard(tmp_path / "b"),
        write_parquet(tmp_path / "c.parquet", ROWS),
    )
    for path, place in zip(files, ("a.json, line 3", "b, record 3", "c.parquet"), strict=True):
        path.write_bytes(path.read_bytes()[:-20])
        assert place in refusal(cli, "inspect", path)


def test_a_bad_crc_is_refused_or_skipped_and_counted(tmp_path, cli):
    content = bytearray(shard(tmp_path / "a").read_bytes())
    content[len(content) // 2] ^= 1
    (tmp_path / "a").write_bytes(content)
    assert "record 2: the content does not match its CRC" in refusal(cli, "inspect", tmp_path)
    found = json.loads(cli("inspect", tmp_path, "--skip-bad", "--json")[1])
    assert (found["episodes"], found["skipped_records"]) == (2, 1)


def test_a_broken_png(tmp_path, cli):
    path = shard(tmp_path / "a", [PNG, PNG[:50], PNG])
    assert "a, record 2" in refusal(cli, "inspect", path)
    assert "a, record 2" in refusal(cli, "train", "bc", "--data", path, "--out", tmp_path / "run")
    assert orl.inspect(orl.read(path, skip_bad=True))["episodes"] == 2


def test_ragged_observations(tmp_path, cli):
    rows = [row | {"obs": [1.0]} if number == 4 else row for number, row in enumerate(ROWS)]
    assert "line 5, column 'obs'" in refusal(cli, "inspect", json_lines(tmp_path / "a.json", rows))
    assert "row 5, column 'obs'" in refusal(
        cli, "inspect", write_parquet(tmp_path / "a.parquet", rows)
    )


def test_a_missing_column_lists_those_found(tmp_path, cli):
    message = refusal(
        cli, "inspect", json_lines(tmp_path / "a.json", [{"sensor": [1], "action": 0}])
    )
    assert "'sensor'" in message and "--column obs=" in message


def test_an_empty_folder_and_a_wrong_path(tmp_path, cli):
    assert "no data files" in refusal(cli, "inspect", tmp_path)
    assert "no such file" in refusal(cli, "inspect", tmp_path / "*.json")


def test_a_pickle_never_runs_code(tmp_path, cli):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    column = base64.b64encode(lz4.frame.compress(pickle.dumps(Payload()))).decode()
    path = json_lines(tmp_path / "a.json", [{"type": "SampleBatch", "obs": column, "actions": [0]}])
    assert "mkdir" in refusal(cli, "inspect", path)
    assert not (tmp_path / "ran").exists()


def test_input_past_a_limit(tmp_path, cli):
    length = struct.pack("<Q", 2**40)
    (tmp_path / "a").write_bytes(length + struct.pack("<I", framing._crc(length)))
    header = b"IHDR" + struct.pack(">II", 10**4, 10**4) + PNG[24:29]
    huge = PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]
    nested = 1
    for _ in range(20):
        nested = {"x": nested}
    for path in (
        tmp_path / "a",
        shard(tmp_path / "b", [huge]),
        json_lines(tmp_path / "c", [{"obs": nested, "action": 0}]),
    ):
        assert "limit" in refusal(cli, "inspect", path)


def test_train_refuses_nan_before_it_starts(tmp_path, cli):
    path = json_lines(tmp_path / "a.json", [ROWS[0] | {"obs": [float("nan"), 0, 0]}, *ROWS[1:]])
    assert "a.json, line 1" in refusal(
        cli, "train", "bc", "--data", path, "--out", tmp_path / "run"
    )
    assert (
        cli("train", "bc", "--data", path, "--out", tmp_path / "run", "--skip-bad", "--steps", 1)[0]
        == 0
    )


def mutations(content, rng, count):
    for _ in range(count):
        changed, at = bytearray(content), int(rng.integers(len(content)))
        kind = rng.integers(4)
        if kind == 0:
            del changed[at:]
        elif kind == 1:
            del changed[at : at + int(rng.integers(1, 40))]
        else:
            for at in rng.integers(len(content), size=1 if kind == 2 else 8):
                changed[at] = rng.integers(256) if kind == 2 else rng.choice(list(b'019-."[]{},e'))
        yield bytes(changed)


def survive_mutation(original, tmp_path, count):
    refused = 0
    for content in mutations(original.read_bytes(), np.random.default_rng(0), count):
        (tmp_path / "mutant").write_bytes(content)
        try:
            assert orl.inspect(orl.read(tmp_path / "mutant"))["steps"] > 0
        except orl.UserError as error:
            assert "mutant" in str(error)
            refused += 1
    assert refused


@pytest.mark.parametrize("format", ["parquet", "json", "tfrecord", "rows", "lines", "csv"])
def test_mutated_files_give_results_or_clear_errors(tmp_path, format):
    if format == "csv":
        (path := tmp_path / "a").write_text(
            "episode,t,obs_0,obs_1,action,done\n"
            + "".join(f"{t // 4},{t % 4},0.5,{t},1,{t % 4 == 3}\n" for t in range(12))
        )
    elif format in ("rows", "lines"):
        path = (write_parquet if format == "rows" else json_lines)(tmp_path / "a", ROWS)
    else:
        dataset(random_episodes(0)).write(tmp_path / "out", format)
        path = next((tmp_path / "out").iterdir())
    survive_mutation(path, tmp_path, int(os.environ.get("MUTATIONS", 60)))


@pytest.mark.parametrize(
    "pattern",
    [
        "real/rllib_json/cartpole_small.json",
        "real/rllib_json/cartpole_2019-02_pyarrow.json",
        "real/rllib_rows/cartpole-v1_large/1_000000_000000.parquet",
        "real/d4rl/hopper_medium_replay-v1.hdf5",
        "written/rllib_json/datasetwriter_multiagent.parquet",
        "written/rllib_json/samplebatch_dict_obs.json",
        "written/rllib_recorded/episodes_cartpole/**/*.parquet",
        "written/rllib_recorded/rows_pendulum/**/*.parquet",
        "written/rl_unplugged/atari/Asterix/run_1-00000-of-00002",
    ],
)
def test_mutated_public_files_give_results_or_clear_errors(shared, tmp_path, pattern):
    survive_mutation(min(shared.glob(pattern)), tmp_path, int(os.environ.get("MUTATIONS", 30)))


@pytest.mark.parametrize("fault", [OSError(28, "No space left"), MemoryError(), ImportError("x")])
def test_a_fault_of_the_machine_is_not_blamed_on_the_data_or_skipped(tmp_path, monkeypatch, fault):
    def fail(*arguments):
        raise fault

    data = orl.read(shard(tmp_path / "a"), skip_bad=True)
    monkeypatch.setattr(framing, "parse", fail)
    with pytest.raises(orl.UserError, match=r"record 1: cannot be read here .* may well be sound"):
        orl.inspect(data)


def test_a_jpeg_that_is_cut_off(tmp_path, cli):
    whole = imagecodecs.jpeg8_encode(
        np.random.default_rng(0).integers(255, size=(64, 64), dtype="u1")
    )
    frames = [whole, whole + b"\0" * 9, whole[: len(whole) // 2]]
    rows = [{"t": t, "obs": frame, "action": 0} for t, frame in enumerate(frames)]
    assert "row 3" in refusal(cli, "inspect", write_parquet(tmp_path / "a.parquet", rows))


def test_an_interlaced_png_is_decoded_in_silence(caplog):
    def chunk(name, content):
        return (
            struct.pack(">I", len(content))
            + name
            + content
            + struct.pack(">I", zlib.crc32(name + content))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 1, 1, 8, 0, 0, 0, 1))
    png = PNG[:8] + header + chunk(b"IDAT", zlib.compress(b"\0\7")) + chunk(b"IEND", b"")
    (episode,) = orl.from_arrays([png], [0]).episodes()
    assert episode.obs.tolist() == [[[7]]] and not caplog.records


@pytest.mark.parametrize(
    "opcode", [b"r" + struct.pack("<I", 2**31), b"\x8e" + struct.pack("<Q", 2**40)]
)
def test_a_pickle_cannot_ask_for_memory(tmp_path, cli, opcode):
    payload = pickle.dumps(np.zeros((1, 2)), 4)[:-1] + opcode + b"."
    column = base64.b64encode(lz4.frame.compress(payload)).decode()
    path = json_lines(tmp_path / "a.json", [{"type": "SampleBatch", "obs": column, "actions": [0]}])
    assert "cannot unpack column 'obs'" in refusal(cli, "inspect", path)
