"""The `inspect`, `convert`, `prepare` and `record` commands."""

from typing import Any

import click

import offline_rl as orl
from offline_rl.cli import options
from offline_rl.core import user_code
from offline_rl.core.addresses import without_secrets
from offline_rl.core.limits import format_size
from offline_rl.core.terminal import lines, say
from offline_rl.recording.spells import MOST_NOISE

_FORMATS = "[parquet|json|tfrecord|lerobot|YOURS]"
_layout = click.option(
    "--layout", type=click.Choice(["episodes", "transitions"]), help="For Atari in tfrecord."
)
_memory_budget = click.option(
    "--memory-budget", metavar="SIZE", help="The most that the data may take, such as 2GB."
)
_out = click.option("--out", required=True, metavar="DIR", help="A new folder or URI.")


@click.command()
@click.argument("paths", nargs=-1, required=True)
@click.option("--env", metavar="ID", help="Check the actions against this environment's space.")
@click.option("--report", metavar="FILE.html", help="Write a page with statistics and plots.")
@click.option(
    "--episode", type=int, multiple=True, metavar="N", help="Play this episode on that page."
)
@_memory_budget
@options.as_json
@options.code
@options.reading
def inspect(
    paths: tuple[str, ...],
    read: options.Reader,
    as_json: bool,
    code: tuple[str, ...],
    **arguments: Any,
) -> None:
    """Show what a dataset holds, and what looks wrong in it."""
    from offline_rl.data.report.text import facts

    user_code.load_all(code)
    summary = orl.inspect(read(paths), **arguments)
    if as_json:
        options.show_json(summary)
    else:
        warnings = lines(summary["warnings"]) or "none"
        options.show_table(facts(summary) | {"Warnings": warnings})


@click.command()
@click.argument("paths", nargs=-1, required=True)
@_out
@click.option("--format", metavar=_FORMATS, default="parquet", show_default=True)
@_layout
@click.option(
    "--top", type=float, metavar="FRACTION", help="Keep this share of the episodes, by return."
)
@options.overwrite
@options.code
@options.reading
def convert(
    paths: tuple[str, ...],
    read: options.Reader,
    out: str,
    top: float | None,
    code: tuple[str, ...],
    **arguments: Any,
) -> None:
    """Write one or more datasets as a new one."""
    user_code.load_all(code)
    data = read(paths)
    if top is not None:
        data = data.top(top)
    data.write(out, **arguments)
    say(f"Wrote {without_secrets(out)}")


@click.command()
@click.argument("paths", nargs=-1, required=True)
@_out
@click.option("--resize", type=int, metavar="N", help="Store pictures at N by N pixels.")
@_memory_budget
@options.overwrite
@options.code
@options.reading
def prepare(
    paths: tuple[str, ...],
    read: options.Reader,
    out: str,
    resize: int | None,
    code: tuple[str, ...],
    **arguments: Any,
) -> None:
    """Read, check and decode a dataset once, into shards that training maps."""
    user_code.load_all(code)
    connectors = None
    if resize is not None:
        connectors = [orl.connectors.DecodePNG(), orl.connectors.Resize(resize)]
    prepared = orl.prepare(read(paths), out, connectors=connectors, **arguments)
    (folder,) = prepared._source.prepared
    count = len(folder.manifest.shards)
    shards = "shards" if count > 1 else "shard"
    nbytes = folder.nbytes + folder.manifest.example.nbytes + folder.manifest.source_example.nbytes
    say(f"Prepared {without_secrets(out)}: {format_size(nbytes)} in {count:,} {shards}")


@click.command()
@click.option("--env", required=True, metavar="ID", help="A Gymnasium id, such as ALE/Pong-v5.")
@_out
@click.option(
    "--policy",
    default="random",
    show_default=True,
    help="A run's folder, random, pong-expert or breakout-expert.",
)
@click.option("--steps", type=int, default=10_000, show_default=True)
@click.option("--epsilon", type=float, default=0.0, help="The share of random actions.")
@click.option(
    "--greedy/--sampled", default=True, help="--sampled draws a run's actions, with probabilities."
)
@click.option(
    "--noise",
    type=float,
    default=MOST_NOISE,
    show_default=True,
    help="The most that is added to sampled continuous actions.",
)
@click.option(
    "--format", metavar=_FORMATS, help="The default is tfrecord for Atari, and otherwise parquet."
)
@_layout
@click.option("--seed", type=int, default=0)
@click.option("--workers", type=int, default=1, help="Processes that play at once.")
@options.overwrite
@options.code
def record(code: tuple[str, ...], **arguments: Any) -> None:
    """Play an environment, and write the play as a dataset."""
    user_code.load_all(code)
    orl.record(**arguments)
    say(f"Wrote {arguments['steps']:,} steps to {without_secrets(arguments['out'])}")
