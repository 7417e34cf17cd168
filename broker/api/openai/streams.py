"""The SDKs take a stream that merely closes for a whole answer, so one that is cut short ends with an error."""

from collections.abc import AsyncIterator, Callable

from sse_starlette import EventSourceResponse
from starlette.types import Message, Receive, Scope, Send

from broker.errors import BrokerError


class TaskStream(EventSourceResponse):
    def __init__(self, task_id: str, frames: AsyncIterator[bytes], error_frame: Callable[[BrokerError], bytes]) -> None:
        detail = f"The broker is restarting. Task {task_id} goes on: retrieve it as a response."
        self._fault: BrokerError | None = BrokerError(503, "draining", detail)
        self._error_frame = error_frame
        super().__init__(self._noting_the_end(frames), sep="\n")

    async def _noting_the_end(self, frames: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        try:
            async for frame in frames:
                yield frame
            self._fault = None
        except BrokerError as error:
            self._fault = error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def sending(message: Message) -> None:
            if self._fault and message["type"] == "http.response.body" and not message.get("more_body"):
                message["body"] = self._error_frame(self._fault)
            await send(message)

        await super().__call__(scope, receive, sending)
