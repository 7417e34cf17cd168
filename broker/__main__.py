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
        sys.exit(f"Without {error.name}, only these commands work: {', '.join(COMMANDS)}. For the rest: pip install .")
    cli.main()


if __name__ == "__main__":
    main()
