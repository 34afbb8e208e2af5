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
        "help": "Read obs, action, reward... from this column, or from A,B,C.",
    },
    "--kind": {
        "multiple": True,
        "metavar": "SOURCE=KIND",
        "help": "Read a column as number, category, time, index, or a format such as %d/%m/%Y.",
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
    "--policy": {"help": "The one policy to read from multi-agent data."},
    "--split": {"help": "The split of an RLDS folder."},
    "--shards": {"type": int, "help": "How many rlu:// shards to download."},
    "--shift-rewards": {
        "is_flag": True,
        "help": "Correct the early rewards of RL Unplugged's Atari episodes.",
    },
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
            options["kinds"] = _parse_kinds(options.pop("kind"))
        return command(read=functools.partial(orl.read, **options), **arguments)

    for flag, settings in reversed(_READING.items()):
        wrapper = click.option(flag, **settings)(wrapper)  # type: ignore[arg-type]
    return wrapper


def _parse_columns(pairs: Sequence[str]) -> dict[str, str | list[str]]:
    columns: dict[str, str | list[str]] = {}
    for pair in pairs:
        name, _, source = pair.partition("=")
        if not name or not source:
            raise orl.UserError(f"--column takes NAME=SOURCE, such as obs=state, but got {pair!r}.")
        columns[name] = source.split(",") if "," in source else source
    return columns


def _parse_kinds(pairs: Sequence[str]) -> dict[str, str]:
    kinds = {}
    for pair in pairs:
        name, _, kind = pair.rpartition("=")
        if not name or not kind:
            raise orl.UserError(
                f"--kind takes SOURCE=KIND, such as zip=category, but got {pair!r}."
            )
        kinds[name] = kind
    return kinds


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
