"""What a request needs from policy before it is routed."""

from dataclasses import replace

from broker import outbound
from broker.errors import BrokerError
from broker.identity import keys, people
from broker.policy import Decision
from broker.scope import Scope
from broker.shapes.tasks import TaskRequest


def permissions(scope: Scope, request: TaskRequest) -> list[Decision]:
    decisions = []
    if person := scope.actor.on_behalf_of:
        is_signed_in = person.startswith(people.PREFIX) and " " not in person and person != people.PREFIX
        if not (is_signed_in or keys.is_principal(person)):
            detail = f"on_behalf_of: {person!r} is not a principal. Name a person or an app, and not a role."
            raise BrokerError(422, "invalid_principal", detail)
        alone = replace(scope, actor=scope.actor._replace(on_behalf_of=""))
        decisions.append(alone.decide("impersonate", person))
    decisions.append(scope.decide("submit", f"kind/{request.kind}"))
    if request.webhook:
        url = outbound.parse_url(request.webhook)
        decisions.append(outbound.judge_name(scope, url.raw_host or "", url.port or 0))
    return decisions
