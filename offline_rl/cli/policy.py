"""`evaluate` and `export`."""

from typing import Any

import click

import offline_rl as orl
from offline_rl.cli import options
from offline_rl.core.errors import warn

_best = click.option("--best", is_flag=True, help="Take the run's best checkpoint, not its latest.")
_ESTIMATORS = {
    "is": "Importance sampling",
    "wis": "Weighted IS",
    "dr": "Doubly robust",
    "fqe": "Fitted Q",
}


@click.command()
@click.argument("run")
@click.option("--env", metavar="ID", help="Play here. The default is the run's own environment.")
@click.option("--episodes", type=int, help="[default: 10]")
@click.option("--seed", type=int)
@click.option("--video", metavar="FILE", help="Film the first episode as .gif or .mp4.")
@options.data("Judge the policy on this data instead.")
@click.option("--gamma", type=float, help="With --data: the discount.  [default: 0.99]")
@click.option(
    "--fqe-updates", type=int, help="With --data: 0 leaves fitted Q out.  [default: 5000]"
)
@click.option(
    "--greedy/--sampled",
    default=None,
    help="The default is greedy, but for continuous actions on --data.",
)
@_best
@options.code
@options.as_json
@options.reading
def evaluate(
    run: str,
    data: tuple[str, ...],
    read: Any,
    greedy: bool | None,
    best: bool,
    code: tuple[str, ...],
    as_json: bool,
    **arguments: Any,
) -> None:
    """Judge a policy in an environment, or on logged data."""
    arguments = options.given(arguments)
    for_data = {name: arguments.pop(name) for name in ("gamma", "fqe_updates") if name in arguments}
    if misplaced := list(arguments if data else for_data):
        raise orl.UserError(
            f"--{misplaced[0].replace('_', '-')} {'does not go with' if data else 'needs'} --data."
        )
    policy = orl.load_policy(run, best=best, code=code)
    if data:
        _compare_columns(run, best, read.keywords.get("columns"))
        result = orl.evaluate_offline(policy, read(data), greedy=greedy, **for_data)
    else:
        result = orl.evaluate(policy, greedy=greedy is not False, **arguments)
    options.show(result, as_json, lambda: _offline_lines(result) if data else _online_lines(result))


def _compare_columns(run: str, best: bool, given: dict[str, Any] | None) -> None:
    from offline_rl.inference.loading import open_checkpoint

    saved = open_checkpoint(run, (), best).manifest["data"]["read"] or {}
    if saved.get("columns") and not given:
        pairs = ((n, s if isinstance(s, str) else ",".join(s)) for n, s in saved["columns"].items())
        flags = " ".join(f"--column {name}={source}" for name, source in pairs)
        warn(f"The run read its data with {flags}. If this data is alike, give that again.")


def _online_lines(result: dict[str, Any]) -> dict[str, str]:
    returns, kind = result["returns"], "greedy" if result["greedy"] else "sampled"
    spread = "{return_mean:.2f} ± {return_std:.2f}".format(**result)
    spread += f", from {min(returns):g} to {max(returns):g}"
    return {"Return": spread, "Episodes": f"{len(returns)}, with {kind} actions"}


def _offline_lines(result: dict[str, Any]) -> dict[str, str]:
    def interval(estimate: dict[str, float]) -> str:
        return "{value:.4g}  (95% interval {low:.4g} to {high:.4g})".format(**estimate)

    fit = ", ".join(
        f"{name} {result[name]:.4g}" for name in ("nll", "accuracy", "mse") if name in result
    )
    lines = {"Fit": f"{fit}, over {result['steps']:,} steps"}
    lines["Judging"] = f"the {result['policy']} policy's return at gamma {result['gamma']}"
    if "data_return" in result:
        lines["The data's own"] = interval(result["data_return"])
    for key, name in _ESTIMATORS.items():
        lines[name] = (
            interval(result["estimates"][key])
            if key in result["estimates"]
            else f"left out: {result['left_out'][key]}"
        )
    if "effective_sample_size" in result:
        lines["Effective samples"] = (
            f"{result['effective_sample_size']:.1f} of {result['episodes']} episodes"
        )
    return lines


@click.command()
@click.argument("run")
@click.option("--out", required=True, metavar="FILE")
@click.option(
    "--format", type=click.Choice(["onnx", "pt2"]), help="The default follows the file's ending."
)
@_best
@options.overwrite
@options.code
def export(run: str, out: str, best: bool, code: tuple[str, ...], **arguments: Any) -> None:
    """Write a policy, with its connectors inside, for another runtime."""
    signature = orl.export(orl.load_policy(run, best=best, code=code), out, **arguments)
    inputs = (
        f"{n}: {spec['dtype']}{['N', *spec['shape']]}".replace("'", "")
        for n, spec in signature["inputs"].items()
    )
    options.show_table(
        {"Wrote": out, "Inputs": "\n".join(inputs), "Outputs": "\n".join(signature["outputs"])}
    )
