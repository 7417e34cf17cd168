"""What a refusal by the meter, the gate or the store means for the task that met it."""

from broker.errors import BrokerError
from broker.executor import Failed, Parked, StopReason
from broker.ledger.holds import OutOfMoney
from broker.util.money import to_usd

CANCELLED = Failed("The task was cancelled.", "cancelled")

_ENDINGS: dict[str, StopReason] = {
    "max_cost": "max_cost",
    "max_steps": "max_steps",
    "policy_denied": "denied",
    "task_not_running": "cancelled",
}


def stop_for(error: BrokerError) -> Failed | Parked | None:
    """None if the adapter may deal with the error and go on."""
    if error.code in _ENDINGS:
        return Failed(error.detail, _ENDINGS[error.code])
    if isinstance(error, OutOfMoney):
        return Parked("budget", {"reason": error.detail, "needed_usd": to_usd(error.needed), **error.extra})
    return None
