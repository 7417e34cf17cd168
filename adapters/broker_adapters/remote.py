"""What agents outside the sandbox share."""

import asyncio
from contextlib import suppress

from pydantic import Field

from broker.executor import Adapter, Failed, Guarantees, Json, Run, Stop

ACCESS_KEY = "harness-broker/access"
POLL_S = 1
CANCEL_TIMEOUT_S = 3
PROBE_TIMEOUT_S = 2


class RemoteAgent(Adapter):
    headers: dict[str, str] = Field(default_factory=dict, repr=False)
    share_token: bool = False
    """Hand it the task token, for the meter and the broker's tools."""
    idempotent: bool = False
    """It may be given the task again after a crash."""
    connect_timeout_s: float = Field(default=30, gt=0)

    @property
    def guarantees(self) -> Guarantees:
        return Guarantees(resumable=self.idempotent)

    def metadata(self, run: Run) -> Json:
        """Sent beside the task."""
        if not self.share_token:
            return dict(run.trace_headers)
        if not (url := run.access.public_url):
            raise Stop(
                Failed("`share_token` needs `public_url`, or in a cluster `cluster.node_url`.", never_started=True)
            )
        access = {"token": run.access.token, "llm_url": f"{url}/llm", "mcp_url": f"{url}/agent/mcp"}
        return {**run.trace_headers, ACCESS_KEY: access | ({"model": run.model_info().name} if self.model else {})}


async def why_unreachable(url: str) -> str | None:
    """Any answer will do, so no credential is sent. It goes the way of a task, through a proxy if there is one."""
    import httpx2

    # Making a client loads the trusted certificates, which takes a while.
    async with await asyncio.to_thread(httpx2.AsyncClient, timeout=PROBE_TIMEOUT_S) as http:
        with suppress(httpx2.HTTPError, httpx2.InvalidURL):
            try:
                async with http.stream("OPTIONS", httpx2.URL(url).copy_with(userinfo=b"", query=None)):
                    pass
            except (httpx2.ConnectError, httpx2.ConnectTimeout):
                return "No connection can be made to its address. Start the agent, or correct `url`."
    return None


def cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return "it did not answer in time" if isinstance(error, TimeoutError) else str(error) or type(error).__name__
