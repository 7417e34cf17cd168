"""Which broker this machine talks to, and as whom: `BROKER_KEY`, or else what `broker login` has saved."""

import fcntl
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlencode

from broker.errors import BrokerError, SetupError, Unreachable
from broker.laptop.transport import Transport

DEFAULT_URL = "http://127.0.0.1:8080"
NO_CREDENTIAL = "Run `broker login ADDRESS`, or set BROKER_KEY to a key. An admin makes one with `broker keys create`."
FORM = {"Content-Type": "application/x-www-form-urlencoded"}
RENEW_AFTER = 2 / 3
"""Of a token's life, so that a request which waits does not outlast it."""


class Credentials:
    """Raises `SetupError` if there are none. A saved sign-in is never sent to any address but its own."""

    def __init__(self, url: str | None = None, key: str | None = None) -> None:
        self._key = (key or os.getenv("BROKER_KEY") or "").strip()
        url, login = url or os.getenv("BROKER_URL"), None if self._key else saved()
        self.transport = Transport(url or (login["url"] if login else DEFAULT_URL))
        if not (self._key or login) or not (self._key.isascii() and self._key.isprintable()):
            raise SetupError(NO_CREDENTIAL)
        if login and login["url"] != self.transport.url:
            raise SetupError(f"You are signed in to {login['url']}, not {url}. Run `broker login {url}`.")

    def token(self) -> str:
        if self._key:
            return self._key
        if time.time() >= (login := self._login())["renew_at"]:
            with _turn():
                login = self._renewed(self._login())
        return str(login["access_token"])

    def header(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.token()}"}

    def _renewed(self, login: dict[str, Any]) -> dict[str, Any]:
        if time.time() < login["renew_at"]:
            return login
        try:
            tokens = oauth(self.transport, "token", grant_type="refresh_token", refresh_token=login["refresh_token"])
        except (BrokerError, Unreachable) as error:
            if isinstance(error, BrokerError) and error.code == "invalid_grant":
                raise self._signed_out() from None
            if time.time() < login["expires_at"]:
                return login
            raise
        return save(self.transport.url, tokens)

    def _login(self) -> dict[str, Any]:
        """Read each time, since another program may have renewed it, or signed in again."""
        if (login := saved()) is None or login["url"] != self.transport.url:
            raise self._signed_out()
        return login

    def _signed_out(self) -> BrokerError:
        return BrokerError(401, "unauthenticated", f"Your sign-in has ended. Run `broker login {self.transport.url}`.")


def oauth(transport: Transport, route: str, **form: str) -> dict[str, Any]:
    return dict(transport.call("POST", f"/oauth/{route}", urlencode(form).encode(), FORM))


def saved() -> dict[str, Any] | None:
    """A damaged file counts as none, so that `broker login` can replace it."""
    try:
        with open(_path(), "rb") as file:
            login = json.load(file)
        return {name: login[name] for name in ("url", "access_token", "refresh_token", "renew_at", "expires_at")}
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None


def save(url: str, tokens: dict[str, Any]) -> dict[str, Any]:
    now, lifetime_s = time.time(), tokens["expires_in"]
    login = {name: tokens[name] for name in ("access_token", "refresh_token")}
    login |= {"url": url, "renew_at": now + lifetime_s * RENEW_AFTER, "expires_at": now + lifetime_s}
    os.makedirs(os.path.dirname(_path()), 0o700, exist_ok=True)
    draft = f"{_path()}.{os.getpid()}"
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        json.dump(login, file)
    os.replace(draft, _path())
    return login


def forget() -> None:
    with _turn():
        os.remove(_path())


@contextmanager
def _turn() -> Iterator[None]:
    with open(f"{_path()}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _path() -> str:
    return os.path.join(os.getenv("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "harness-broker", "login.json")
