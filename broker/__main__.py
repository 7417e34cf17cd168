import sys

from broker.laptop import AGENTS, COMMANDS


def main() -> None:
    """A laptop's commands start without the rest, so that they are quick and need no other package."""
    match sys.argv[1:]:
        # As agents run it before each tool call. Loading argparse would add much to its time.
        case ["hook", agent, "--url" | "--relay" as option, value] if agent in AGENTS:
            from broker.laptop import hook

            sys.exit(hook.run(agent, value) if option == "--url" else hook.run(agent, None, relay_file=value))
    if len(sys.argv) > 1 and sys.argv[1] in COMMANDS:
        from broker.laptop import commands

        sys.exit(commands.main(sys.argv[1], sys.argv[2:]))
    try:
        from broker import cli
    except ModuleNotFoundError as error:
        sys.exit(_explain_light_install(error.name))
    cli.main()


def _explain_light_install(missing: str | None) -> int:
    """After `pip install --no-deps`. Returns the exit code."""
    listed = "\n".join(f"  {name:18}{purpose}" for name, purpose in COMMANDS.items())
    text = f"This installation has only the commands for a laptop:\n\n{listed}\n\n"
    text += f"The others need packages such as {missing}. Install the broker again without --no-deps to get them."
    is_asked_for = sys.argv[1:] in ([], ["--help"], ["-h"])
    print(text, file=sys.stdout if is_asked_for else sys.stderr)
    return 0 if is_asked_for else 1


if __name__ == "__main__":
    main()
