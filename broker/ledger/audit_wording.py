"""An audit row as a sentence."""

from collections import defaultdict

from broker.executor import Json
from broker.store import Row

RIGHTS = ("approve", "admin")
"""An allow of these says only that someone could act. What they then did has a row of its own."""
_WISHES = {
    "submit": "submit a task of kind {name}",
    "run": "run the executor {name}",
    "delegate": "hand a task to {name}, whose tools the broker cannot gate",
    "call": "call the {family} {name}",
    "connect": "connect to {name}",
    "deliver": "open a pull request in {name}",
    "approve": "decide approvals for {object}",
    "read": "read {object}",
    "watch": "watch a screen of the team {name}",
    "control": "take control of a screen of the team {name}",
    "impersonate": "work on behalf of {object}",
    "admin": "manage {object}",
}
_ACTIONS = {
    "approvals.approve": "{who} approved {asked}.",
    "approvals.deny": "{who} denied {asked}.",
    "keys.create": "{who} made a key for {principal}.",
    "keys.rotate": "{who} replaced the key {object} with {replaced_by}.",
    "keys.revoke": "{who} revoked the key {object}.",
    "top_up": "{who} topped up {budget} by ${amount_usd}.",
    "top_up.undo": "{who} took back a top-up of ${amount_usd} from {budget}.",
    "top_up.request": "{who} asked for ${amount_usd} more in {budget}.",
    "top_up.decline": "{who} declined {asked_by}'s request for ${amount_usd} more in {budget}.",
    "policy.reload": "{who} changed the policy.",
    "policy.tests": "{who} changed the policy's tests.",
    "budgets.reload": "{who} changed the budgets.",
    "config.reload": "{who} changed the config: {sections}.",
    "sessions.open": "{who} signed in.",
    "sign_ins.approve": "{who} signed in a device for {client}.",
    "sign_ins.link": "{who} made a link that signs in as {object}.",
    "sign_ins.end": "{who} ended a sign-in of {principal} with {client}.",
    "connections.open": "{who} connected their account at {object}.",
    "connections.end": "{who} disconnected the account of {principal} at {object}.",
    "accounts.link": "{who} linked an account at {object}.",
    "accounts.unlink": "{who} unlinked the account of {principal} at {object}.",
    "pause": "{who} paused the calls of {object}.",
    "unpause": "{who} ended the pause of {object}.",
    "tasks.cancel": "{who} cancelled the task {object}.",
    "tasks.resume": "{who} resumed the task {object}.",
    "tasks.erase": "{who} erased the content of {tasks}.",
    "screen.taken": "{who} took control of the screen of the task {object}.",
    "screen.returned": "{who} handed back the screen of the task {object}.",
    "screen.abandoned": "{who} did not hand back the screen of the task {object}, so it was cleared.",
    "calls.erase": "{who} erased the calls that {object} made outside tasks.",
    "sessions.erase": "{who} erased the calls of the session {object}.",
    "memories.delete": "{who} deleted the memory {object}.",
    "webhook_secret.rotate": "{who} replaced their webhook secret.",
    "reconcile": "{who} booked {adjustments} adjustments from an invoice of {name}.",
    "restore": "{who} restored a backup.",
}


def summary(row: Row, detail: Json) -> str:
    """Who did or was refused what, and why. A row from an earlier release may lack some of the detail."""
    family, _, name = row["object"].partition("/")
    who = "An edit on disk" if row["principal"] == "local:files" else row["principal"]
    words = defaultdict(lambda: "?", {key: _plain(value) for key, value in detail.items()})
    words.update(who=who, object=row["object"], family=family, name=name, action=row["action"])
    if row["type"] == "budget":
        return f"{who} was refused for lack of money. {detail.get('reason', '')}"
    if row["type"] == "decision":
        return _decision(row, detail, _WISHES.get(row["action"], "{action} {object}").format_map(words))
    wish = f"call {detail['tool']}" if detail.get("tool") else "start a task"
    words["asked"] = f"{detail['asked_by']}'s request to {wish}" if "asked_by" in detail else "a request"
    words["budget"] = f"the budget {name}" + (f" for {detail['principal']}" if detail.get("principal") else "")
    sentence = _ACTIONS.get(row["action"], "{who}: {action} {object}.").format_map(words)
    return f"{sentence} Reason: {why}" if (why := detail.get("reason") or detail.get("note")) else sentence


def _decision(row: Row, detail: Json, wish: str) -> str:
    who = row["principal"] + (f", for {detail['on_behalf_of']}," if detail.get("on_behalf_of") else "")
    if row["effect"] == "deny":
        why = detail.get("reason") or (f"The rule is {row['rule']}." if row["rule"] else "No rule allowed it.")
        return f"{who} was not allowed to {wish}. {why}"
    if detail.get("approval") == "approved":
        return f"{who} had the approval, and went on to {wish}."
    if detail.get("approval") == "denied":
        return f"{who} did not get the approval, and so did not {wish}."
    if row["effect"] == "ask":
        return f"{who} needed approval to {wish}."
    return f"{who} has the right to {wish}." if row["action"] in RIGHTS else f"{who} was allowed to {wish}."


def _plain(value: object) -> str:
    if not isinstance(value, list):
        return str(value)
    return ", ".join(map(str, value[:10])) + (f" and {len(value) - 10} more" if value[10:] else "")
