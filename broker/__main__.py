import sys

from broker.laptop import COMMANDS


def main() -> None:
    """A laptop's commands start without the rest, so that they are quick and need no other package."""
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
