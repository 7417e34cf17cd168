"""What a caller may see and do. Every API uses these, so that none of them decides anything."""

from dataclasses import dataclass

from broker.meter import Meter
from broker.routing.router import Router
from broker.runtime import Runtime, RuntimeRef
from broker.services.approvals import Approvals
from broker.services.audit import Audit
from broker.services.authority import Authority
from broker.services.books import Books
from broker.services.budgets import Budgets
from broker.services.connections import Connections
from broker.services.conversations import Conversations
from broker.services.devices import Devices
from broker.services.keys import Keys
from broker.services.links import Links
from broker.services.notes import Notes
from broker.services.notifications import Notifications
from broker.services.outcomes import Outcomes
from broker.services.pauses import Pauses
from broker.services.people import People
from broker.services.policies import Policies
from broker.services.policy_edits import PolicyEdits
from broker.services.replays import Replays
from broker.services.sessions import Sessions
from broker.services.sign_ins import SignIns
from broker.services.tasks import Tasks
from broker.services.teams import Teams
from broker.store import Store
from broker.tasks.admission import Admission
from broker.tasks.channel import TaskTokens
from broker.tasks.dispatch import Dispatcher
from broker.tools.gate import Gate
from broker.workspaces.storage import Storage


@dataclass(frozen=True)
class Services:
    """All that the APIs and the console can reach of a running broker."""

    store: Store
    runtime_ref: RuntimeRef
    meter: Meter
    router: Router
    gate: Gate
    tokens: TaskTokens
    storage: Storage
    admission: Admission
    authority: Authority
    tasks: Tasks
    conversations: Conversations
    approvals: Approvals
    keys: Keys
    teams: Teams
    sign_ins: SignIns
    connections: Connections
    devices: Devices
    people: People
    links: Links
    sessions: Sessions
    pauses: Pauses
    policies: Policies
    audit: Audit
    policy_edits: PolicyEdits
    notifications: Notifications
    books: Books
    budgets: Budgets
    outcomes: Outcomes
    replays: Replays
    notes: Notes
    dispatcher: Dispatcher

    @property
    def runtime(self) -> Runtime:
        return self.runtime_ref.current
