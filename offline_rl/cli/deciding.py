"""The `compare` and `predict` commands."""

import itertools
import os
from typing import Any

import click

import offline_rl as orl
from offline_rl.cli import options, recalling
from offline_rl.core.addresses import without_secrets
from offline_rl.core.terminal import aligned, lines, say

_memory_budget = click.option("--memory-budget", metavar="SIZE", help="Such as 2GB.")


@click.command()
@click.argument("runs", nargs=-1, required=True, metavar="RUN...")
@click.option("--data", multiple=True, metavar="PATH...", help="Episodes that no run trained on.")
@click.option(
    "--env", metavar="ID", help="Play here. With no --data, the default is the runs' own."
)
@click.option("--episodes", type=int, help="To play.  [default: 30]")
@click.option("--seed", type=int, help="Of the episodes to play.")
@click.option("--gamma", type=float, help="On data: the discount.  [default: 0.99]")
@click.option("--fqe-updates", type=int, help="On data: the length of each critic's fit.")
@click.option("--sampled", is_flag=True, help="Judge sampled actions, not greedy ones.")
@click.option("--checkpoints", is_flag=True, help="Rank every checkpoint that a run has kept.")
@click.option("--report", metavar="FILE.html", help="Also write a page, for one run or several.")
@_memory_budget
@options.code
@options.as_json
@options.reading
def compare(
    runs: tuple[str, ...],
    data: tuple[str, ...],
    read: options.Reader,
    sampled: bool,
    code: tuple[str, ...],
    as_json: bool,
    **arguments: Any,
) -> None:
    """Rank policies on held-out data or in an environment, beside the logged behaviour."""
    from offline_rl.core import user_code

    user_code.load_all(code)
    # A shell makes further arguments of `--data logs/*.json`. A run is never a file.
    further = tuple(filter(os.path.isfile, runs)) if data else ()
    runs = tuple(run for run in runs if run not in further)
    given = options.given(arguments)
    if data and "env" not in given:
        _refuse_options(given, ("episodes", "seed"), "in an environment")
    else:
        _refuse_options(given, ("gamma", "fqe_updates"), "on --data, with no --env")
    dataset = None
    if data and runs:
        provenance = orl.load_policy(runs[0])._provenance
        dataset = recalling.read_as_run_did(data + further, read, provenance.data)
    result = orl.compare(runs, dataset, greedy=not sampled, **given)
    if as_json:
        options.show_json(result)
        return
    say(lines(_lines(result)))
    if "report" in given:
        say(f"Wrote {given['report']}")


def _refuse_options(given: dict[str, Any], names: tuple[str, ...], where: str) -> None:
    for name in names:
        if name in given:
            raise orl.UserError(f"{options.flag_of(name)} is for comparing {where}.")


def _lines(result: dict[str, Any]) -> list[str]:
    from offline_rl.evaluation.ranking import LOGGED, interval

    def judged(difference: dict[str, Any] | None) -> str:
        return f"{difference['verdict']}: {interval(difference)}" if difference else ""

    policies = result["policies"]
    count = len(policies)
    pairs_of_ranks = itertools.combinations(range(count), 2)
    differences = dict(zip(pairs_of_ranks, result["differences"], strict=True))
    next_heading = "Against the next" if count > 1 else ""
    log_heading = "Against the log" if result["logged"] else ""
    rows = [["", "Value", next_heading, log_heading]]
    for rank, policy in enumerate(policies):
        lead = differences.get((rank, rank + 1))
        rows.append(
            [policy["name"], interval(policy), judged(lead), judged(policy.get("over_logged"))]
        )
    if result["logged"]:
        rows.append([LOGGED, interval(result["logged"]), "", ""])
    return [result["verdict"], "", aligned(rows), "", result["measure"]]


@click.command()
@click.argument("run")
@options.data("The rows to act on. They need no action or reward.")
@click.option("--out", required=True, metavar="FILE", help="A .csv, .parquet or .jsonl file.")
@click.option("--values", is_flag=True, help="Add the critic's value of each action.")
@options.best
@_memory_budget
@options.overwrite
@options.code
@options.reading
def predict(
    run: str,
    data: tuple[str, ...],
    out: str,
    read: options.Reader,
    values: bool,
    best: bool,
    memory_budget: str | None,
    overwrite: bool,
    code: tuple[str, ...],
) -> None:
    """Write each row's action and probabilities, beside the row's own keys."""
    from offline_rl.data import table_files

    if not data:
        raise orl.UserError("There are no rows to act on. Give them with --data.")
    table_files.check_target(out, overwrite)
    policy = orl.load_policy(run, best=best, code=code)
    table = policy.predict(list(data), values=values, memory_budget=memory_budget, **read.keywords)
    table_files.write(table, out)
    options.show_table(
        {
            "Wrote": f"{without_secrets(out)}, {table.num_rows:,} rows",
            "Columns": ", ".join(table.column_names),
        }
    )
