"""The running broker that `BROKER_URL` and `BROKER_KEY` name."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx2

from broker.errors import BrokerError, SetupError

DEFAULT_URL = "http://127.0.0.1:8080"


class Remote:
    def __init__(self) -> None:
        key = os.getenv("BROKER_KEY")
        if not key:
            raise SetupError("Set BROKER_KEY to a key. `broker keys create PRINCIPAL` makes one.")
        self._url = os.getenv("BROKER_URL") or DEFAULT_URL
        self._http = httpx2.Client(base_url=self._url, headers={"Authorization": f"Bearer {key.strip()}"}, timeout=60)

    def get(self, path: str, **query: Any) -> Any:
        with self.open(
            "GET", path, params={name: value for name, value in query.items() if value is not None}
        ) as reply:
            return json.loads(reply.read())

    def post(self, path: str, body: Any = None) -> Any:
        with self.open("POST", path, json=body) as reply:
            return json.loads(reply.read())

    def items(self, path: str, **query: Any) -> Iterator[Any]:
        """From every page."""
        while True:
            page = self.get(path, **query)
            yield from page["items"]
            if not page["next"]:
                return
            query["cursor"] = page["next"]

    def events(self, task_id: str) -> Iterator[Any]:
        """All but the submission, which may hold a whole repository."""
        headers = {"Accept": "text/event-stream", "Last-Event-ID": "1"}
        with self.open("GET", f"/v1/tasks/{task_id}/events", headers=headers) as reply:
            pending = b""
            for chunk in reply.iter_bytes():
                *lines, pending = (pending + chunk).split(b"\n")
                yield from (json.loads(line[5:]) for line in lines if line.startswith(b"data:"))

    @contextmanager
    def open(self, method: str, path: str, **options: Any) -> Iterator[httpx2.Response]:
        try:
            with self._http.stream(method, path, **options) as reply:
                if reply.is_error:
                    is_ours = reply.headers.get("content-type") == "application/problem+json"
                    problem = json.loads(reply.read()) if is_ours else {"code": "", "detail": reply.reason_phrase}
                    raise BrokerError(reply.status_code, problem["code"], problem["detail"])
                yield reply
        except httpx2.TransportError as error:
            raise SetupError(
                f"No answer from {self._url} ({error}). Start `broker serve`, or set BROKER_URL."
            ) from None
