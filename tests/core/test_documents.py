"""No wrong value in a metadata or config file gives a traceback."""

import copy
import json
import math
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import zarr
from robots import write_lerobot

import offline_rl as orl
from offline_rl.checkpoints import checkpoint_files

pytestmark = pytest.mark.filterwarnings("ignore")
ABSENT = object()
WRONG = [None, "x", -1, 0.5, math.inf, [], [None], {}, {"x": [[]]}, True, ABSENT]


def places(value, path=()):
    yield path
    keys = (
        value
        if isinstance(value, dict)
        else range(len(value[:2]))
        if isinstance(value, list)
        else ()
    )
    for key in keys:
        yield from places(value[key], (*path, key))


def with_value(document, path, value):
    if not path:
        return None if value is ABSENT else value
    changed = parent = copy.deepcopy(document)
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = value
    if value is ABSENT:
        del parent[path[-1]]
    return changed


def write_json(file, document):
    file.write_text(json.dumps(document) + "\n")


def write_checkpoint(file, document):
    if isinstance(document, dict):
        document = {key: document[key] for key in document if key != "sha256"}
        document["sha256"] = checkpoint_files._manifest_checksum(document)
    write_json(file, document)


def write_header(file, document):
    table = pq.read_table(file)
    pq.write_table(table.replace_schema_metadata({"offline_rl": json.dumps(document)}), file)


@pytest.fixture(scope="module")
def sound(tmp_path_factory, shared):
    folder = tmp_path_factory.mktemp("sound")
    rng = np.random.default_rng(0)
    obs = {"x": rng.normal(size=(60, 2)), "plan": ["a", "b"] * 30}
    orl.from_arrays(obs, np.arange(60) % 2, np.ones(60), episode_id=np.arange(60) // 6).write(
        folder / "data"
    )
    orl.record("CartPole-v1", folder / "played", steps=30)
    orl.prepare(
        orl.read(folder / "played"), folder / "prepared", connectors=[orl.connectors.FrameStack(1)]
    )
    orl.train(
        orl.MARWIL(batch_size=4),
        orl.read(folder / "data"),
        out=folder / "run",
        steps=1,
        model=orl.Model(hidden=(4,)),
        progress=False,
    )
    write_lerobot(folder / "lerobot")
    store = zarr.open_group(folder / "zarr", mode="w")
    store["data/state"] = store["data/action"] = obs["x"]
    store["meta/episode_ends"] = [30, 60]
    rlds = min(
        shared.rglob("features.json"),
        key=lambda file: (
            sum(f.stat().st_size for f in file.parent.iterdir())
            if list(file.parent.glob("*tfrecord*"))
            else math.inf
        ),
    )
    shutil.copytree(rlds.parent, folder / "rlds", copy_function=shutil.copyfile)
    shutil.copytree(
        shared / "written/minari/cartpole-hdf5-v0", folder / "minari", copy_function=shutil.copyfile
    )
    write_json(
        folder / "flags.json",
        {
            "data": [str(folder / "data")],
            "lr": 0.1,
            "hidden": [4],
            "beta": 1,
            "keep": 2,
            "scaling": None,
            "columns": {"reward": "reward"},
            "set": {"gamma": 0.9},
        },
    )
    return folder


RESUME = "train --resume --steps 2 --out {}"
CHECKPOINT = "checkpoints/step-00000001/checkpoint.json"
FILES = {
    "lerobot/meta/info.json": ["inspect {}"],
    "zarr/data/state/.zarray": ["inspect {}"],
    "zarr/meta/episode_ends/.zarray": ["inspect {}"],
    "rlds/dataset_info.json": ["inspect {}"],
    "minari/data/metadata.json": ["inspect {}"],
    "played/part-00000.parquet": ["inspect {}"],
    "prepared/prepared.json": ["inspect {}", "train bc --steps 1 --hidden 4 --data {} --out new"],
    "run/config.json": ["train --steps 1 --config {}/config.json --out new", RESUME],
    "run/metrics.jsonl": [RESUME],
    "run/best.json": ["predict {} --best --data {data} --out new.csv"],
    f"run/{CHECKPOINT}": ["predict {} --data {data} --out new.csv", RESUME],
    "flags.json": ["train marwil --steps 1 --config {} --out new"],
}


@pytest.mark.parametrize("tries", [25, pytest.param(10**6, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", FILES)
def test_one_wrong_value(sound, name, tries, cli, tmp_path, monkeypatch):
    top = name.split("/")[0]
    write = {".parquet": write_header, "oint.json": write_checkpoint}
    write = next((write[ending] for ending in write if name.endswith(ending)), write_json)
    is_parquet = write is write_header
    document = json.loads(
        pq.read_schema(sound / name).metadata[b"offline_rl"]
        if is_parquet
        else (sound / name).read_text()
    )
    changes = [(path, value) for path in places(document) for value in WRONG]
    tracebacks = []
    for number in np.random.default_rng(0).permutation(len(changes))[:tries]:
        work = tmp_path / str(number)
        work.mkdir()
        monkeypatch.chdir(work)
        if top != name:
            shutil.copytree(sound / top, top, copy_function=shutil.copyfile)
        write(work / name, with_value(document, *changes[number]))
        for command in FILES[name]:
            try:
                code, _, error = cli(*command.format(top, data=sound / "data").split())
                assert code == 0 or (code == 2 and "Error: " in error)
            except Exception as error:
                tracebacks.append(f"{changes[number]}, {command[:14]}: {error!r}"[:200])
        shutil.rmtree(work)
    assert not tracebacks, "\n".join(sorted(tracebacks))


@pytest.mark.parametrize(
    ("place", "value"),
    [(("algorithm", "fields", "gamma"), "x"), (("policy", "allowed_actions"), [])],
)
def test_a_wrong_value_in_a_checkpoint_is_named(sound, tmp_path, cli, place, value):
    run = shutil.copytree(sound / "run", tmp_path / "run")
    manifest = json.loads((run / CHECKPOINT).read_text())
    write_checkpoint(run / CHECKPOINT, with_value(manifest, place, value))
    code, _, error = cli(*RESUME.format(run).split())
    assert code == 2 and place[-1] in error


def test_a_table_for_a_flag_of_one_value(tmp_path, cli):
    write_json(tmp_path / "flags.json", {"lr": {"x": 1}})
    code, _, error = cli("train", "bc", "--config", tmp_path / "flags.json", "--out", tmp_path)
    assert code == 2 and "--lr" in error


def test_the_message_names_the_file_the_place_and_what_was_expected(sound, tmp_path, cli):
    folder = shutil.copytree(sound / "lerobot", tmp_path / "lerobot")
    info = json.loads((folder / "meta/info.json").read_text())
    write_json(folder / "meta/info.json", with_value(info, ("features", "action", "shape"), [None]))
    _, _, error = cli("inspect", folder)
    assert "meta/info.json: 'features.action.shape.0' is null, but should be a valid int" in error


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("deep.json", "[" * 5000 + "]" * 5000, "not valid JSON"),
        ("deep.yaml", "a: " + "[" * 5000 + "]" * 5000, "not valid YAML"),
        ("deep.toml", "a = " + "[" * 5000 + "]" * 5000, "not valid TOML"),
        ("loop.yaml", "hidden: &a [*a]", "past the limit"),
        (
            "many.yaml",
            "a0: &a0 {x: 1}\n"
            + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60)),
            "past the limit",
        ),
    ],
    ids=range(5),
)
def test_a_config_that_has_no_end(tmp_path, cli, name, content, message):
    (tmp_path / name).write_text(content)
    code, _, error = cli("train", "bc", "--config", tmp_path / name, "--out", tmp_path / "run")
    assert code == 2 and message in error
