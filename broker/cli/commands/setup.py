"""Setting up and running a server."""

import gc
import os
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from broker.cli.connection import operator
from broker.cli.options import DEFAULT_CONFIG, AsJson, ConfigFile
from broker.cli.output import print_json, print_table, say

app = typer.Typer()

PROVIDER_HELP = (
    "openai, anthropic, gemini, bedrock, vertex, azure, foundry, openrouter, ollama, vllm, "
    "or the URL of a local OpenAI-compatible server."
)


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR")] = Path(),
    provider: Annotated[str | None, typer.Option(help=f"{PROVIDER_HELP} Default: the one whose key is set.")] = None,
    model: Annotated[str | None, typer.Option(help="The provider's name for the model.")] = None,
    as_json: AsJson = False,
) -> None:
    """Write a starter config and policy."""
    from broker.starter import as_served, choose_preset, write_starter

    preset, doubt = as_served(choose_preset(provider), model)
    written = write_starter(folder, preset)
    if doubt:
        say(doubt, "yellow")
    if as_json:
        print_json({"provider": preset.name, "model": preset.model, "files": [str(path) for path in written]})
        return
    steps = [f"cd {folder}"] if folder != Path() else []
    steps += [f"export {variable}=..." for variable in preset.variables if not os.getenv(variable)]
    steps += [
        "export BROKER_KEY=$(broker keys create app)",
        "broker doctor",
        "broker serve & sleep 3",
        'broker run "Say hello"',
        "broker console    # prints a link that signs you in as admin",
    ]
    say(f"Wrote {', '.join(map(str, written))} for {preset.model} at {preset.name}. Next:\n")
    say("\n".join(f"  {step}" for step in steps))


@app.command()
def serve(
    config: ConfigFile = DEFAULT_CONFIG,
    host: str = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8080,
    log_level: Literal["debug", "info", "warning", "error"] = "info",
    work: Annotated[bool, typer.Option(help="In a cluster, --no-work leaves tasks to `broker worker`.")] = True,
) -> None:
    """Serve the API and work on tasks."""
    # Start-up makes little garbage, and the server turns the collector on again once it is up.
    gc.disable()
    from broker import server

    server.serve(config, host, port, log_level, executors=None if work else (), needs_cluster=not work)


@app.command()
def console(
    principal: Annotated[str, typer.Argument(help="Who to sign in as.")] = "admin",
    config: ConfigFile = DEFAULT_CONFIG,
    as_json: AsJson = False,
) -> None:
    """Print a link that signs in to the console once. It works on the store, and needs no key."""
    from broker.config.load import load_config
    from broker.identity.keys import is_principal
    from broker.laptop.credentials import DEFAULT_URL
    from broker.ops.first_admin import sign_in_link
    from broker.store import write_once

    if not is_principal(principal):
        raise typer.BadParameter(f"{principal!r} cannot sign in. Name a person, such as admin, and not a role.")
    settings = load_config(config, needs_secrets=False)
    url = (settings.public_url or os.getenv("BROKER_URL") or DEFAULT_URL).rstrip("/")
    link = write_once(settings, sign_in_link, url, principal, operator())
    if as_json:
        print_json({"url": link})
    else:
        print(link)
        say(f"Open it within 15 minutes, while `broker serve` runs. The policy says what {principal} may do.", "dim")


@app.command()
def install(
    adapters: Annotated[list[str] | None, typer.Argument(help="Or a sandbox. Default: all adapters.")] = None,
    as_json: AsJson = False,
) -> None:
    """Install the pinned CLI agents that adapters drive."""
    from importlib.metadata import entry_points

    from broker.routing.executors import adapter_class
    from broker.sandbox import backends

    names = adapters or sorted(entry_points(group="broker.adapters").names)
    sandboxes = entry_points(group=backends.GROUP).names
    classes = {name: backends.sandbox_class(name) if name in sandboxes else adapter_class(name) for name in names}
    rows = [{"adapter": name, "result": found.install()} for name, found in classes.items()]
    print_table(rows, ("adapter", "result"), as_json=as_json)


@app.command()
def demo(
    provider: Annotated[str | None, typer.Option(help=f"Use a real model: {PROVIDER_HELP}")] = None,
    console: Annotated[bool | None, typer.Option(help="Leave the console open. Default: on a terminal.")] = None,
) -> None:
    """Watch a broker do a few tasks. It needs no key."""
    from broker.cli.tour import show_demo

    show_demo(provider, sys.stdin.isatty() if console is None else console)
