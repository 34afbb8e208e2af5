"""The `cache` commands."""

import datetime

import click

from offline_rl.cli import options
from offline_rl.core.limits import format_size
from offline_rl.core.terminal import say


@click.group()
def cache() -> None:
    """Show or empty the cache of prepared data."""


@cache.command("list")
@options.as_json
def list_entries(as_json: bool) -> None:
    """Show what the cache holds, the most recently used first."""
    from offline_rl.data.prepared import cache

    entries = cache.entries()[::-1]
    if as_json:
        listed = [
            {
                "path": str(entry.path),
                "data": entry.description,
                "bytes": entry.nbytes,
                "used": _when(entry.last_used),
            }
            for entry in entries
        ]
        options.show_json({"folder": str(cache.root()), "limit": cache.limit(), "entries": listed})
        return
    for entry in entries:
        say(f"{format_size(entry.nbytes):>8}  {_when(entry.last_used)}  {entry.description}")
    total = format_size(sum(entry.nbytes for entry in entries))
    say(f"{total:>8}  in {cache.root()}, of at most {format_size(cache.limit())}")


def _when(seconds: float) -> str:
    return f"{datetime.datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M}"


@cache.command()
def clear() -> None:
    """Remove all prepared data from the cache, but for what a run is using."""
    from offline_rl.data.prepared import cache

    entries = cache.entries()
    removed = [entry for entry in entries if cache.remove(entry.path)]
    say(f"Removed {format_size(sum(entry.nbytes for entry in removed))} from {cache.root()}")
    for entry in entries:
        if entry not in removed:
            say(f"Kept, since it is in use: {entry.description}")
