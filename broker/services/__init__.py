"""What a caller may see and do. Every API uses these, so that none of them decides anything."""

from dataclasses import dataclass

from broker.live import Live
from broker.meter import Meter
from broker.routing.router import Router
from broker.services.approvals import Approvals
from broker.services.authority import Authority
from broker.services.books import Books
from broker.services.keys import Keys
from broker.services.notes import Notes
from broker.services.notifications import Notifications
from broker.services.outcomes import Outcomes
from broker.services.policies import Policies
from broker.services.replays import Replays
from broker.services.sessions import Sessions
from broker.services.tasks import Tasks
from broker.store import Store
from broker.tasks.admission import Admission
from broker.tasks.dispatch import Dispatcher
from broker.tasks.run import Plant


@dataclass
class Services:
    store: Store
    live: Live
    meter: Meter
    router: Router
    plant: Plant
    admission: Admission
    authority: Authority
    tasks: Tasks
    approvals: Approvals
    keys: Keys
    sessions: Sessions
    policies: Policies
    notifications: Notifications
    books: Books
    outcomes: Outcomes
    replays: Replays
    notes: Notes
    dispatcher: Dispatcher
