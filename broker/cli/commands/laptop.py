"""Lists the commands of `broker.laptop`, which read their own arguments."""

import sys

import typer

from broker.laptop import COMMANDS

app = typer.Typer()


def run(context: typer.Context) -> None:
    from broker.laptop import commands

    # Typer would drop the `--` before an agent's own arguments.
    name = str(context.info_name)
    raise typer.Exit(commands.main(name, sys.argv[sys.argv.index(name) + 1 :]))


for name, summary in COMMANDS.items():
    settings = {"allow_extra_args": True, "ignore_unknown_options": True}
    app.command(name, help=summary, context_settings=settings, add_help_option=False)(run)
