"""For tests, ours and yours: a scripted model provider that speaks real HTTP, and a real broker to point at it."""

from broker.testing.local import LocalBroker
from broker.testing.provider import ScriptedProvider
from broker.testing.script import (
    Asked,
    Script,
    Served,
    Turn,
    calls,
    fails,
    out_of_credit,
    overflows,
    rate_limited,
    says,
)
from broker.testing.vendors import VENDORS

__all__ = [
    "VENDORS",
    "Asked",
    "LocalBroker",
    "Script",
    "ScriptedProvider",
    "Served",
    "Turn",
    "calls",
    "fails",
    "out_of_credit",
    "overflows",
    "rate_limited",
    "says",
]
