from broker.shapes import Outgoing


class ScheduleView(Outgoing):
    name: str
    cron: str
    timezone: str
    principal: str
    kind: str
    next_at: str | None
    last_at: str | None
    last_task_id: str | None
    last_error: str | None
    """Why the last tick was refused."""
