"""The `broker` command. Each module in `commands` adds its own, and imports what is slow only when one runs."""

import io
import logging
import pkgutil
import sys
from importlib import import_module

import typer

from broker.cli import commands
from broker.cli.following import FAILED, UNREACHABLE
from broker.cli.output import say
from broker.errors import BrokerError, SetupError
from broker.util.environment import keep_loopback_off_proxies

# The order of `broker --help`, by module. One that is not listed comes last.
PANELS = {
    "Set up": ("setup", "doctor"),
    "Work": ("run", "tasks", "sessions", "approvals", "outcomes", "replay", "eval"),
    "On your laptop": ("laptop",),
    "Money": ("spend", "budgets", "ledger"),
    "Administer": ("keys", "people", "policy", "server"),
}


def build() -> typer.Typer:
    app = typer.Typer(
        name="broker",
        help="One endpoint for agent work: one meter, one gate, one ledger.",
        no_args_is_help=True,
        pretty_exceptions_enable=False,
    )
    panels = {name: title for title, names in PANELS.items() for name in names}
    for name in dict.fromkeys([*panels, *(module.name for module in pkgutil.iter_modules(commands.__path__))]):
        part = import_module(f"{commands.__name__}.{name}").app
        for command in (*part.registered_commands, *part.registered_groups):
            command.rich_help_panel = panels.get(name, "Operate")
        app.add_typer(part)
    return app


def main() -> None:
    keep_loopback_off_proxies()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # A command reports a store's failure itself, with no traceback. A server sets up its own log.
    logging.getLogger("broker.store").addHandler(logging.NullHandler())
    try:
        build()(prog_name="broker")
    except Exception as error:
        from broker.client import Unreachable
        from broker.executor import ProcessError

        if not isinstance(error, BrokerError | SetupError | ProcessError):
            raise
        needs_confirming = isinstance(error, BrokerError) and error.code == "confirmation_needed"
        say(f"Error: {error}" + (" Run it again with --confirm." if needs_confirming else ""), "red")
        sys.exit(UNREACHABLE if isinstance(error, Unreachable) else FAILED)
