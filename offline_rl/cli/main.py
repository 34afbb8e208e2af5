"""The entry point, and how warnings and errors reach the terminal."""

import sys
import warnings
from typing import Any

import click

import offline_rl
from offline_rl.cli import data, policy, train
from offline_rl.cli.options import printable
from offline_rl.core.errors import OfflineRLWarning, TrainingError, UserError


@click.group(
    commands=[data.inspect, data.convert, data.record, train.train, policy.evaluate, policy.export]
)
@click.version_option(offline_rl.__version__)
def command() -> None:
    """Logged trajectories in, a trained policy out."""


def main(arguments: list[str] | None = None) -> None:
    """Exits with 2 and one message for what the user can mend. Our faults keep a traceback."""
    usual = warnings.showwarning

    def show(message: Any, category: type[Warning], *rest: Any) -> None:
        if issubclass(category, OfflineRLWarning):
            click.echo(f"Warning: {printable(message)}", err=True)
        else:
            usual(message, category, *rest)

    with warnings.catch_warnings():
        warnings.showwarning = show  # type: ignore[assignment]
        try:
            command.main(arguments, "offline-rl", standalone_mode=False)
        except click.ClickException as error:
            error.show()
            sys.exit(2)
        except (UserError, TrainingError) as error:
            click.echo(f"Error: {printable(error)}", err=True)
            sys.exit(2)
        except click.Abort:
            sys.exit(130)
