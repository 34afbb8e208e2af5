"""Options that several commands share, and how commands print their results."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import click

import offline_rl as orl
from offline_rl.core.terminal import lines, printable, say

Command = Callable[..., Any]
# `orl.read`, with the reading options that were given as its `keywords`.
Reader: TypeAlias = "functools.partial[orl.Dataset]"

as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
code = click.option(
    "--code",
    multiple=True,
    metavar="FILE",
    help="A Python file with your own connectors, model, algorithm or format.",
)
best = click.option("--best", is_flag=True, help="Take the run's best checkpoint, not its latest.")
ignore = click.option(
    "--ignore",
    multiple=True,
    metavar="COLUMN",
    help="On data: an unused column that only follows from the action.",
)
overwrite = click.option("--overwrite", is_flag=True, help="Replace what is there.")
_READING = {
    "--column": {
        "multiple": True,
        "metavar": "NAME=SOURCE",
        "help": "Read obs, action, reward... from this column, from A,B,C or A*, or from -A, "
        "its opposite. The name unused takes a column's role away.",
    },
    "--kind": {
        "multiple": True,
        "metavar": "SOURCE=KIND",
        "help": "Read a column as number, category, picture, time, index, or a format: %d/%m/%Y.",
    },
    "--fill": {
        "type": click.Choice(["mean", "zero"]),
        "help": "Fill in missing observations, and flag them for the model.",
    },
    "--decimal": {"type": click.Choice([".", ","]), "help": "A CSV file's decimal mark."},
    "--suspect-rows": {
        "type": click.Choice(["auto", "keep", "drop"]),
        "help": "What to do with rows that look like no real steps.",
    },
    "--engine": {"type": click.Choice(["auto", "local", "ray"]), "help": "Where files are read."},
    "--time-limit": {
        "type": int,
        "help": "Episodes that end at this step are truncated, and unmarked ones are cut there.",
    },
    "--episode-ids": {
        "type": click.Choice(["auto", "global", "per_file"]),
        "help": "What an episode id covers.",
    },
    "--ends": {
        "type": click.Choice(["auto", "as_logged", "terminated"]),
        "help": "Whether the end flags are right as logged, or unmarked ends are terminations.",
    },
    "--newest-first": {"is_flag": True, "help": "The rows of each file go back in time."},
    "--shift": {
        "multiple": True,
        "metavar": "ROLE=WHEN",
        "help": "The action or the reward is stored a row late or early, as in reward=late.",
    },
    "--time-axis": {"type": int, "help": "0 or 1, for arrays with an axis of episodes too."},
    "--pictures": {"metavar": "FOLDER", "help": "Where the pictures are that a column names."},
    "--policy": {"help": "The one policy to read from multi-agent data."},
    "--split": {"help": "The split of an RLDS folder."},
    "--shards": {"type": int, "help": "How many rlu:// shards to download."},
    "--shift-rewards": {"is_flag": True, "help": "Short for --shift reward=early."},
    "--skip-bad": {"is_flag": True, "help": "Leave bad records out, and count them."},
}


def data(help: str) -> Callable[[Command], Command]:
    """Adds `--data`, which also takes the further paths that a shell makes of `logs/*.json`."""

    def add(command: Command) -> Command:
        @click.option("--data", multiple=True, metavar="PATH...", help=help)
        @click.argument("further", nargs=-1, metavar="")
        @functools.wraps(command)
        def wrapper(data: tuple[str, ...], further: tuple[str, ...], **arguments: Any) -> Any:
            if further and not data:
                raise orl.UserError(f"Unexpected {further[0]!r}. If it is data, put --data first.")
            return command(data=data + further, **arguments)

        return wrapper

    return add


def reading(command: Command) -> Command:
    """Adds the reading options. The command gets them as `read`, a function from paths to data."""

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> Any:
        names = [flag.removeprefix("--").replace("-", "_") for flag in _READING]
        options = given({name: arguments.pop(name) for name in names})
        if "column" in options:
            options["columns"] = _parse_columns(options.pop("column"))
        if "kind" in options:
            options["kinds"] = _parse_pairs(options.pop("kind"), "--kind", "zip=category")
        if "shift" in options:
            options["shift"] = _parse_pairs(options["shift"], "--shift", "reward=late")
        return command(read=functools.partial(orl.read, **options), **arguments)

    for flag, settings in reversed(_READING.items()):
        wrapper = click.option(flag, **settings)(wrapper)  # type: ignore[arg-type]
    return wrapper


def _parse_columns(pairs: Sequence[str]) -> Any:
    from offline_rl.data.options import ColumnChoices, with_columns_added

    columns: ColumnChoices = {}
    for pair in pairs:
        name, _, source = pair.partition("=")
        if not name or not source:
            raise orl.UserError(f"--column takes NAME=SOURCE, such as obs=state, but got {pair!r}.")
        columns = with_columns_added(
            columns, {name: source.split(",") if "," in source else source}
        )
    return columns


def _parse_pairs(pairs: Sequence[str], flag: str, example: str) -> dict[str, str]:
    parsed = {}
    for pair in pairs:
        name, _, value = pair.rpartition("=")
        if not name or not value:
            raise orl.UserError(f"{flag} takes a pair such as {example}, but got {pair!r}.")
        parsed[name] = value
    return parsed


def given(options: dict[str, Any]) -> dict[str, Any]:
    """The options that the user gave. Click passes None, False or `()` for the others."""
    return {
        name: value
        for name, value in options.items()
        if value is not None and value is not False and value != ()
    }


def take(options: dict[str, Any], *names: str) -> dict[str, Any]:
    """Removes those of `names` that are in `options`, and returns them."""
    return {name: options.pop(name) for name in names if name in options}


def flag_of(name: str) -> str:
    """The flag for a keyword, such as `--time-limit` for `time_limit`."""
    return "--" + name.replace("_", "-")


def show_json(result: Any) -> None:
    """Prints strict JSON, in which NaN and the infinities are null."""
    strict = json.loads(json.dumps(result), parse_constant=lambda _: None)
    say(json.dumps(strict))


def show_table(table: dict[str, str]) -> None:
    """Prints names and texts in two aligned columns."""
    width = max(map(len, table)) + 2
    for name, text in table.items():
        first, *others = printable(text).split("\n")
        say(lines([name.ljust(width) + first, *(" " * width + line for line in others)]))
