"""An adapter is anybody's code. What it returns is looked over before the journal, or a caller, relies on it."""

from decimal import Decimal
from typing import get_args

from broker.executor import Adapter, Done, Failed, Parked, Result, Run, StopReason, WaitingFor
from broker.util.jsontext import encode


async def of(adapter: Adapter, run: Run) -> Result:
    """Raises `BrokerError` for a result that JSON cannot hold."""
    result: object = await adapter.run(run)
    if not isinstance(result, Done | Failed | Parked):
        return Failed(f"The adapter returned a {type(result).__name__}. It must return Done, Failed or Parked.")
    if fault := _fault(result):
        return Failed(f"The adapter returned {type(result).__name__} with {fault}.")
    return result


def _fault(result: Result) -> str | None:
    if not isinstance(result.detail, dict):
        return "a detail that is not a dict"
    if isinstance(result, Parked):
        encode(result.detail)
        return None if result.waiting_for in get_args(WaitingFor) else f"the unknown wait {result.waiting_for!r}"
    text = result.output if isinstance(result, Done) else result.error
    if not isinstance(text, str):
        return f"a {type(text).__name__} in place of a text"
    if isinstance(result, Failed) and (result.stop_reason == "done" or result.stop_reason not in get_args(StopReason)):
        return f"the stop reason {result.stop_reason!r}"
    encode((text, result.detail))
    return None if isinstance(result.reported_cost_usd, Decimal | None) else "a reported cost that is not a Decimal"
