from broker.shapes import Outgoing


class MemoryView(Outgoing):
    id: str
    team: str | None
    """Null for a memory that is its principal's alone."""
    principal: str
    text: str
    reason: str
    data: list[str]
    """The data classes of the task that wrote it. A task that recalls it takes them on."""
    task_id: str
    created_at: str
