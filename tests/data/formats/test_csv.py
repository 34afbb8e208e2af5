import csv
import json

import pytest
from helpers import (
    assert_same_episodes,
    lines,
    random_episodes,
    read,
    step_rows,
    without,
)

import offline_rl as orl

EPISODES = random_episodes(0, final=True)
ROWS = step_rows(EPISODES)


def csv_rows():
    spread = [
        {f"{n}_{i}": x for n in ("obs", "next_obs") for i, x in enumerate(row[n])} for row in ROWS
    ]
    return [a | b for a, b in zip(spread, without(ROWS, "obs", "next_obs"), strict=True)]


@pytest.mark.parametrize("kind", ["csv", "jsonl"])
@pytest.mark.parametrize(
    "habit", ["clean", "bom", "crlf", "blank lines", "upper case", "semicolons", "TRUE", "1", "1.0"]
)
def test_text_as_people_save_it(tmp_path, kind, habit):
    spell = {"TRUE": lambda flag: str(flag).upper(), "1": int, "1.0": float}.get(habit, bool)
    rows = [
        {
            n.upper() if habit == "upper case" else n: spell(v) if isinstance(v, bool) else v
            for n, v in row.items()
        }
        for row in (csv_rows() if kind == "csv" else ROWS)
    ]
    path = tmp_path / f"data.{kind}"
    with path.open("w", newline="") as stream:
        if kind == "csv":
            writer = csv.DictWriter(
                stream,
                rows[0],
                delimiter=";" if habit == "semicolons" else ",",
                lineterminator="\n",
            )
            writer.writeheader()
            writer.writerows(rows)
        else:
            stream.write(lines(rows))
    text = path.read_text().replace("\n", {"crlf": "\r\n", "blank lines": "\n\n"}.get(habit, "\n"))
    path.write_bytes(text.encode("utf-8-sig" if habit == "bom" else "utf-8"))
    assert_same_episodes(read(path), EPISODES)


def test_csv_with_named_columns(tmp_path, cli):
    (tmp_path / "a.csv").write_text("angle,speed,push,done\n1,2,0,0\n3,4,1,1\n5,6,1,1\n")
    first, second = read(tmp_path, columns={"obs": ["speed", "angle"], "action": "push"})
    assert (first.obs.tolist(), second.actions.tolist(), first.rewards) == (
        [[2, 1], [4, 3]],
        [1],
        None,
    )
    _, out, _ = cli(
        "inspect", tmp_path, "--column", "obs=speed,angle", "--column", "action=push", "--json"
    )
    assert json.loads(out)["episodes"] == 2


@pytest.mark.parametrize(("delimiter", "obs"), [("\t", "1,5"), (",", '"1,5"'), (";", "1")])
def test_a_point_between_thousands_is_never_taken_for_a_decimal_point(tmp_path, delimiter, obs):
    rows = [("obs", "action", "reward", "done"), (obs, "0", "950", "0"), (obs, "1", "1.200", "1")]
    (tmp_path / "log.csv").write_text("\n".join(map(delimiter.join, rows)))
    options = {}
    if delimiter == ";":
        with pytest.raises(orl.DataError, match=r"column 'reward'.* --decimal ,"):
            read(tmp_path)
        options = {"decimal": ","}
    assert read(tmp_path, **options)[0].rewards.tolist() == [950, 1200]
