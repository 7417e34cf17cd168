from broker.shapes import Outgoing


class WebhookSecret(Outgoing):
    secret: str
    """Signs the webhooks of the tasks that you submit."""


class UndeliveredView(Outgoing):
    id: str
    target: str
    topic: str
    created_at: str
    attempts: int
    next_attempt_at: str | None
    """Null once it has been given up."""
    last_error: str | None
