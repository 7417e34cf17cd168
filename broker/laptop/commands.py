"""The laptop's commands. Each imports only what it needs, since a hook runs before every tool call."""

import argparse
import sys
from collections.abc import Sequence

from broker.errors import BrokerError, SetupError, Unreachable
from broker.laptop import AGENTS, COMMANDS
from broker.util.environment import keep_loopback_off_proxies

FAILED, UNREACHABLE, INTERRUPTED = 1, 4, 130


def main(command: str, args: Sequence[str]) -> int:
    keep_loopback_off_proxies()
    parser = argparse.ArgumentParser(f"broker {command}", description=COMMANDS[command], allow_abbrev=False)
    try:
        return _HANDLERS[command](parser, list(args)) or 0
    except (BrokerError, SetupError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return UNREACHABLE if isinstance(error, Unreachable) else FAILED
    except KeyboardInterrupt:
        return INTERRUPTED


def _login(parser: argparse.ArgumentParser, args: list[str]) -> None:
    from broker.laptop.login import log_in

    parser.add_argument("address", nargs="?", help="Default: BROKER_URL, or the broker that you last signed in to.")
    parser.add_argument("--no-browser", action="store_true", help="Only print the link.")
    given = parser.parse_args(args)
    log_in(given.address, opens_browser=not given.no_browser)


def _logout(parser: argparse.ArgumentParser, args: list[str]) -> None:
    from broker.laptop.login import log_out

    parser.parse_args(args)
    log_out()


def _launch(parser: argparse.ArgumentParser, args: list[str]) -> int:
    from broker.laptop.launch import launch

    parser.epilog = "All after `--` goes to the agent."
    parser.add_argument("agent", choices=AGENTS)
    parser.add_argument("--model", help="One of the broker's. Default: the nearest to the agent's own.")
    parser.add_argument("--team", help="Which of your teams pays.")
    split = args.index("--") if "--" in args else len(args)
    given, unknown = parser.parse_known_args(args[:split])
    if unknown:
        parser.error(f"put the agent's own arguments after `--`, as in: broker launch {given.agent} -- {unknown[0]}")
    return launch(given.agent, args[split + 1 :], model=given.model, team=given.team)


def _managed_settings(parser: argparse.ArgumentParser, args: list[str]) -> None:
    from broker.laptop import managed
    from broker.laptop.transport import Transport

    parser.add_argument("agent", choices=managed.AGENTS)
    parser.add_argument("address", help="Where laptops reach the broker.")
    parser.add_argument("--program", default="/usr/local/bin/broker", help="Where this command is on the laptops.")
    given = parser.parse_args(args)
    print(managed.settings(given.agent, Transport(given.address).url, given.program))


def _token(parser: argparse.ArgumentParser, args: list[str]) -> None:
    from broker.laptop.credentials import Credentials

    parser.add_argument("--url", help="Fail unless the token is for the broker at this address.")
    print(Credentials(parser.parse_args(args).url).token())


def _hook(parser: argparse.ArgumentParser, args: list[str]) -> int:
    from broker.laptop import hook

    parser.add_argument("agent", choices=AGENTS)
    parser.add_argument("--url", help="The broker's address.")
    given = parser.parse_args(args)
    return hook.run(given.agent, given.url)


_HANDLERS = {
    "login": _login,
    "logout": _logout,
    "launch": _launch,
    "managed-settings": _managed_settings,
    "token": _token,
    "hook": _hook,
}
