from broker.executor import Checkpoint, ModelRequested, Run


class Mail:
    """What people say to the task. A checkpoint keeps it, in case the task waits before a request has carried it."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._unsent: list[str] = []
        self._may_have_leftovers = run.task.resumed

    async def collect(self) -> list[str]:
        said = await self._leftovers() if self._may_have_leftovers else []
        self._may_have_leftovers = False
        if fresh := await self._run.inbox():
            said += fresh
            await self._run.checkpoint({"unsent": self._unsent + said})
        self._unsent += said
        return said

    def mark_sent(self) -> None:
        self._unsent = []

    async def _leftovers(self) -> list[str]:
        saved = await self._run.last_event(Checkpoint)
        if saved is None:
            return []
        later = (event for event in await self._run.events(ModelRequested) if event.seq > saved.seq)
        return [] if any(event.purpose == "main" for event in later) else saved.data["unsent"]
