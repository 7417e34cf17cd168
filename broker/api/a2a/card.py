from collections.abc import Sequence
from importlib.metadata import version

from broker.executor import Json
from broker.schemas.playbooks import PlaybookView
from broker.util.jsontext import dumps

VERSION = version("harness-broker")
GENERAL = {"id": "general", "name": "general", "description": "Any task, said in words.", "tags": ["general"]}


def card(base_url: str, playbooks: Sequence[PlaybookView]) -> Json:
    return {
        "name": "Harness Broker",
        "description": "Runs a task on one of the company's agents, under your policy and budget.",
        "version": VERSION,
        "supportedInterfaces": [{"url": f"{base_url}/a2a", "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}],
        "capabilities": {"streaming": True, "pushNotifications": False, "extendedAgentCard": True},
        "securitySchemes": {"key": {"httpAuthSecurityScheme": {"scheme": "bearer"}}},
        "securityRequirements": [{"schemes": {"key": {"list": []}}}],
        "defaultInputModes": ["text/plain", "application/json"],
        "defaultOutputModes": ["text/plain"],
        "skills": list(({"general": GENERAL} | {playbook.kind: _skill(playbook) for playbook in playbooks}).values()),
    }


def _skill(playbook: PlaybookView) -> Json:
    usage = (
        f'Set the message\'s metadata to {{"broker": {{"kind": "{playbook.kind}"}}}}, '
        f"and send a data part that fits {dumps(playbook.fields_schema)}"
    )
    description = f"{playbook.description} {usage}".strip()
    return {"id": playbook.kind, "name": playbook.kind, "description": description, "tags": ["playbook"]}
