"""`broker login` and `broker logout`."""

import os
import sys
import time
import webbrowser
from contextlib import suppress
from typing import Any

from broker.errors import BrokerError, SetupError, Unreachable
from broker.laptop import credentials
from broker.laptop.credentials import oauth
from broker.laptop.transport import Transport

DEVICE_GRANT = "urn:ietf:params:oauth:grant-type:device_code"
SLOW_DOWN_S = 5


def log_in(url: str | None, *, opens_browser: bool) -> None:
    earlier = credentials.saved()
    url = url or os.getenv("BROKER_URL") or (earlier["url"] if earlier else credentials.DEFAULT_URL)
    transport = Transport(url if "://" in url else f"https://{url}")
    if not transport.is_secure:
        raise SetupError("Give an https:// address. Plain http:// is only for loopback.")
    try:
        started = oauth(transport, "device_authorization", client_id="broker")
    except Unreachable as error:
        examples = "`broker login broker.example.com`, or `broker login http://127.0.0.1:8080` on this machine"
        raise Unreachable(f"{error} Give your broker's address, as in {examples}.") from None
    page = started["verification_uri_complete"]
    _say(f"Open {page}\nand confirm that it shows the code {started['user_code']}.")
    # With no display, Python would start a text browser in this terminal.
    if opens_browser and (sys.platform == "darwin" or os.getenv("DISPLAY") or os.getenv("WAYLAND_DISPLAY")):
        webbrowser.open(page)
    tokens = _collect(transport, started)
    credentials.save(transport.url, tokens)
    if earlier:
        with suppress(BrokerError, SetupError):
            _revoke(earlier)
    _say(f"Signed in to {transport.url} as {tokens['email']}.")
    if os.getenv("BROKER_KEY"):
        _say("BROKER_KEY is set, and is used in place of this sign-in until you unset it.")


def log_out() -> None:
    if (login := credentials.saved()) is None:
        _say("You are not signed in.")
        return
    credentials.forget()
    try:
        _revoke(login)
    except (BrokerError, SetupError) as error:
        fix = f"End the sign-in at {login['url']}/account too."
        raise SetupError(f"This machine has forgotten its tokens, but the broker was not told. {error} {fix}") from None
    _say(f"Signed out of {login['url']}.")


def _collect(transport: Transport, started: dict[str, Any]) -> dict[str, Any]:
    interval_s, deadline = started["interval"], time.monotonic() + started["expires_in"]
    while time.monotonic() < deadline:
        time.sleep(interval_s)
        try:
            with suppress(Unreachable):
                return oauth(transport, "token", grant_type=DEVICE_GRANT, device_code=started["device_code"])
        except BrokerError as error:
            if error.code == "slow_down":
                interval_s += SLOW_DOWN_S
            elif error.code != "authorization_pending":
                raise
    raise SetupError("The code was not confirmed in time. Run `broker login` again.")


def _revoke(login: dict[str, Any]) -> None:
    oauth(Transport(login["url"]), "revoke", token=login["refresh_token"])


def _say(text: str) -> None:
    print(text, file=sys.stderr)
