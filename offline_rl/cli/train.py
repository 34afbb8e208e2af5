"""The `train` command."""

import ast
import dataclasses
from typing import Any

import click

import offline_rl as orl
from offline_rl.cli import config_file, options, recalling
from offline_rl.core import documents
from offline_rl.core.errors import MalformedError, warn
from offline_rl.core.terminal import say


def _parse_sizes(context: Any, parameter: Any, text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    if not all(part.strip().isdecimal() for part in text.split(",")):
        raise click.BadParameter("write whole numbers with commas between, such as 256,256")
    return tuple(map(int, text.split(",")))


@click.command()
@click.argument(
    "algorithm", required=False, metavar="auto|bc|marwil|iql|cql|td3bc|rebrac|flow|flowq"
)
@options.data("Files, folders, globs or URIs.")
@click.option("--out", required=True, metavar="DIR", help="The run's folder or URI.")
@click.option(
    "--config",
    metavar="FILE",
    is_eager=True,
    callback=config_file.load,
    help="A run's config.json, to repeat it; or JSON, TOML or YAML with any of these flags.",
)
@click.option("--env", metavar="ID", help="Evaluate in this environment.")
@click.option("--steps", type=int, help="Updates, in total. The default follows the data.")
@click.option("--max-seconds", type=float, help="Stop after training this long.")
@click.option("--stop-return", type=float, help="Stop once an evaluation reaches this.")
@click.option("--batch-size", type=int, help="Over all learners.  [default: 256]")
@click.option("--lr", type=float, help="[default: 0.001]")
@click.option("--grad-clip", type=float, help="The largest gradient norm.")
@click.option(
    "--advantage",
    type=click.Choice(["returns", "td", "td_on_returns"]),
    help="MARWIL: where advantages come from, if not from a network.",
)
@click.option(
    "--set",
    "fields",
    multiple=True,
    metavar="NAME=VALUE",
    help="Any other field of the algorithm, such as beta=1.",
)
@click.option("--seed", type=int)
@click.option("--seeds", type=int, help="Train with this many seeds, and sum them up.")
@click.option(
    "--sweep",
    multiple=True,
    metavar="NAME=A,B",
    help="Try each of these values, with each seed.  [default seeds: 3]",
)
@click.option(
    "--action-scale",
    type=click.Choice(["auto", "raw", "normalized"]),
    help="normalized: the data's ±1 means the environment's bounds.",
)
@click.option(
    "--action-space",
    type=click.Choice(["auto", "discrete", "continuous"]),
    help="Overrule what the logged actions look like.",
)
@click.option("--model", type=click.Choice(["auto", "mlp", "cnn", "lstm", "gru"]))
@click.option(
    "--hidden", callback=_parse_sizes, metavar="N,N", help="The sizes of the dense layers."
)
@click.option("--seq-len", type=int, help="Steps to train on in each sequence.")
@click.option("--burn-in", type=int, help="Earlier steps that only warm the memory up.")
@click.option("--chunk", type=int, help="Train on this many actions from each step on.")
@click.option("--play", type=int, help="Play this many of them before looking again.")
@click.option("--ema", type=float, help="Act with averaged weights, such as 0.999.")
@click.option("--goals", is_flag=True, help="Learn to reach any observation. Needs no rewards.")
@click.option("--online-steps", type=int, help="Then go on learning from this much play in --env.")
@click.option("--updates-per-step", type=float, help="For each step of that play.  [default: 1]")
@click.option("--holdout", type=float, help="The share of episodes held out.  [default: 0.05]")
@click.option("--device", help="auto, cpu, cuda or cuda:N.")
@click.option("--precision", type=click.Choice(["auto", "fp32", "bf16"]))
@click.option("--fast/--no-fast", default=None, help="--no-fast runs each update in plain PyTorch.")
@click.option("--cuda-graphs", is_flag=True, help="On a GPU, replay the loss as a CUDA graph.")
@click.option(
    "--memory-budget", metavar="SIZE", help="For data on one node, such as 500MB. More is streamed."
)
@click.option("--stream", is_flag=True, help="Stream even data that would fit.")
@click.option("--num-learners", type=int)
@click.option("--gpus-per-learner", type=float)
@click.option("--cpus-per-learner", type=float)
@click.option("--placement", type=click.Choice(["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"]))
@click.option(
    "--wait-for-resources", is_flag=True, help="Wait without limit for other jobs, or new nodes."
)
@click.option(
    "--lr-scaling",
    type=click.Choice(["sqrt", "linear"]),
    help="Take --lr as that for a batch of 256.",
)
@click.option("--checkpoint-every", type=int, help="[default: 1000]")
@click.option("--eval-every", type=int, help="The default is to evaluate at the end.")
@click.option("--eval-episodes", type=int, help="[default: 10]")
@click.option(
    "--eval-parallel", is_flag=True, help="Evaluate in another process while training goes on."
)
@click.option("--resume", is_flag=True, help="Go on with the run in --out, and its settings.")
@click.option("--overwrite", is_flag=True, help="Replace the run in --out.")
@click.option("--warm-start", metavar="RUN", help="Start from this run's weights, where they fit.")
@options.code
@options.reading
def train(
    algorithm: str | None,
    data: tuple[str, ...],
    read: options.Reader,
    code: tuple[str, ...],
    fields: tuple[str, ...],
    sweep: tuple[str, ...],
    config: config_file.Config,
    fast: bool | None,
    **arguments: Any,
) -> None:
    """Train a policy on logged data.

    A --code file may set CONNECTORS (a list) and MODEL, define an algorithm to name here, and
    register a format.
    """
    from offline_rl.data.formats import registry
    from offline_rl.training.settings import Settings

    from_code = _arguments_from_code(code)
    settings, changes = _split_others(config.others)
    arguments = settings | from_code | options.given(arguments)
    if fast is not None:
        arguments["fast"] = fast
    is_sweep = bool(sweep) or "seeds" in arguments
    resumed = _saved_config(arguments["out"]) if "resume" in arguments else {}
    saved = resumed or config.run
    if "resume" in arguments and not saved and not algorithm and _is_choosing(arguments["out"]):
        algorithm = "auto"
    elif "resume" in arguments and not saved and not (algorithm and data):
        raise orl.UserError(f"{arguments['out']} holds no run to resume. Check the path.")

    changes |= options.take(arguments, "batch_size", "lr", "grad_clip", "advantage")
    changes |= _parse_fields(fields)
    chosen = _with_fields(_base_algorithm(algorithm, saved), changes)
    is_built_in = type(chosen).__module__.startswith("offline_rl.")
    if code and not from_code and not saved and is_built_in and not registry.registered_names():
        warn(f"{code[0]} sets neither CONNECTORS nor MODEL, so the defaults are used.")

    scaling = options.take(
        arguments, "gpus_per_learner", "cpus_per_learner", "placement", "wait_for_resources"
    )
    if scaling:
        saved_scaling = saved.get("settings", {}).get("scaling") or {}
        arguments |= Settings.from_file({"scaling": saved_scaling | scaling})
    if "hidden" in arguments:
        model = _base_model(arguments.get("model"), saved)
        arguments["model"] = dataclasses.replace(model, hidden=arguments.pop("hidden"))

    dataset = _dataset(data, read, saved)
    if config.run and not resumed:
        dataset, arguments = _repeated(config.run, dataset, arguments)
    if not is_sweep:
        _show_metrics(orl.train(chosen, dataset, **arguments).metrics)
    elif "overwrite" in arguments:
        raise orl.UserError("A sweep does not overwrite. Choose another --out, or add --resume.")
    elif dataset is None:
        raise orl.UserError("There is no data to train on. Give it with --data.")
    else:
        orl.sweep(chosen, dataset, grid=_parse_grid(sweep), **arguments)


def _split_others(others: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """What a file gives besides flags, as settings of `train` and fields of the algorithm."""
    from offline_rl.training.settings import SETTING_NAMES, Settings

    fields = {name: _literal(str(value)) for name, value in others.items()}
    return Settings.from_file(options.take(fields, *SETTING_NAMES)), fields


def _repeated(
    run: dict[str, Any], dataset: "orl.Dataset | None", given: dict[str, Any]
) -> tuple["orl.Dataset", dict[str, Any]]:
    """The data and the arguments of `train` that repeat a run, with `given` overriding its own."""
    from offline_rl.training import request

    if dataset is None:
        dataset = request.read_again(run["data"]["read"])
    connectors = given.pop("connectors", None)
    model = given.pop("model", None)
    connectors, model, arguments = request.as_saved(run, connectors, model, given)
    warm_start = {"warm_start": run["warm_start"]} if "warm_start" in run else {}
    return dataset, warm_start | arguments | {"connectors": connectors, "model": model}


def _arguments_from_code(files: tuple[str, ...]) -> dict[str, Any]:
    """Runs the `--code` files, and returns the `connectors` and `model` that they set."""
    from offline_rl.core import user_code

    arguments = {}
    for module in user_code.load_all(files):
        for name, value in vars(module).items():
            if name in ("CONNECTORS", "MODEL"):
                arguments[name.lower()] = value
    return arguments


def _saved_config(out: str) -> dict[str, Any]:
    """The configuration of the run in `out`. It is empty if there is no run."""
    from offline_rl.checkpoints.folder import RunFolder

    return RunFolder(out).read_config() or {}


def _is_choosing(out: str) -> bool:
    from offline_rl.checkpoints.folder import RunFolder
    from offline_rl.training.auto.choosing import has_begun

    return has_begun(RunFolder(out))


def _parse_fields(pairs: tuple[str, ...]) -> dict[str, Any]:
    """Reads `--set NAME=VALUE`."""
    split = (pair.partition("=") for pair in pairs)
    return {name.replace("-", "_"): _literal(text) for name, _, text in split}


def _parse_grid(pairs: tuple[str, ...]) -> dict[str, list[Any]]:
    """Reads `--sweep NAME=A,B`. A value with commas of its own stands in brackets."""
    grid = {}
    for name, parsed in _parse_fields(pairs).items():
        if isinstance(parsed, str):
            values = parsed.split(",")
        elif isinstance(parsed, tuple):
            values = list(parsed)
        else:
            values = [parsed]
        grid[name] = [_literal(each) if isinstance(each, str) else each for each in values]
    return grid


def _literal(text: str) -> Any:
    """A value that is not a Python literal is taken as text. Lists become tuples."""
    from offline_rl.core.serialization import with_tuples

    try:
        return with_tuples(ast.literal_eval(text))
    except (ValueError, SyntaxError, TypeError):
        return text


def _base_algorithm(name: str | None, saved: dict[str, Any]) -> "orl.Algorithm":
    """The saved run's algorithm, unless `name` asks for another, which starts from its defaults."""
    from offline_rl.algorithms.td3 import TD3Base
    from offline_rl.core import serialization

    family = serialization.family(orl.Algorithm)
    trainable = [cls for cls in family if cls.loss is not orl.Algorithm.loss and cls is not TD3Base]
    trainable.insert(0, orl.Auto)
    known = {cls.__name__.lower(): cls for cls in trainable}
    described = saved.get("algorithm")
    if described and (name is None or _class_name(described).lower() == name.lower()):
        return serialization.restore(orl.Algorithm, described, "algorithm")
    if name is not None and name.lower() in known:
        return known[name.lower()]()
    unknown = f"There is no algorithm {name!r}. " if name else ""
    raise orl.UserError(f"{unknown}Name one after 'train': {', '.join(known)}.")


def _class_name(described: dict[str, Any]) -> str:
    return described["name"].rpartition(".")[2]


def _with_fields(base: "orl.Algorithm", changes: dict[str, Any]) -> "orl.Algorithm":
    names = [field.name for field in dataclasses.fields(base)]
    try:
        return dataclasses.replace(base, **documents.fields_of(type(base), changes))
    except MalformedError as error:
        raise orl.UserError(f"For {type(base).__name__}, {error}.") from error
    except TypeError as error:
        raise orl.UserError(
            f"{type(base).__name__} cannot take {changes}. Its fields are: {', '.join(names)}."
        ) from error


def _base_model(given: Any, saved: dict[str, Any]) -> "orl.Model":
    """The model that `--hidden` changes: the one given, else the saved run's, else the default."""
    from offline_rl.models import config, saving

    if given is not None:
        return config.as_model(given)
    if saved:
        return saving.restore(saved["policy"]["model"])
    return config.as_model("auto")


def _dataset(
    paths: tuple[str, ...], read: options.Reader, saved: dict[str, Any]
) -> "orl.Dataset | None":
    """The data to train on. None leaves it to a resumed run to read its own again."""
    if paths:
        return recalling.read_as_run_did(paths, read, saved["data"]) if saved else read(paths)
    saved_keywords = saved.get("data", {}).get("read") or {}
    if read.keywords and "path" in saved_keywords:
        return orl.read(**(saved_keywords | read.keywords))
    return None


def _show_metrics(metrics: dict[str, float]) -> None:
    if "return_mean" in metrics:
        say(f"Return: {metrics['return_mean']:.1f} ± {metrics['return_std']:.1f}")
    if "success_rate" in metrics:
        say(f"Success: {metrics['success_rate']:.0%}")
    held_out = [
        f"{name.removeprefix('val_')} {value:.4g}"
        for name, value in metrics.items()
        if name.startswith("val_")
    ]
    if held_out:
        say(f"Held out: {', '.join(held_out)}")
