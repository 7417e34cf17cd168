"""The `broker` command. Each module in `commands` adds its own, and imports what is slow only when one runs."""

import pkgutil
import sys
from importlib import import_module

import typer

from broker.cli import commands
from broker.cli.following import FAILED, UNREACHABLE
from broker.cli.output import say
from broker.errors import BrokerError, SetupError


def build() -> typer.Typer:
    app = typer.Typer(
        name="broker",
        help="One endpoint for agent work: one meter, one gate, one ledger.",
        no_args_is_help=True,
        pretty_exceptions_enable=False,
    )
    for module in pkgutil.iter_modules(commands.__path__):
        app.add_typer(import_module(f"{commands.__name__}.{module.name}").app)
    return app


def main() -> None:
    try:
        build()(prog_name="broker")
    except Exception as error:
        from broker.client import Unreachable
        from broker.executor import ProcessError

        if not isinstance(error, BrokerError | SetupError | ProcessError):
            raise
        say(f"Error: {error}", "red")
        sys.exit(UNREACHABLE if isinstance(error, Unreachable) else FAILED)
