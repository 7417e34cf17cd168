"""Lets a caller of any format use a model of any other. The rest of this package is imported on first use.

`callers/` read a request into the terms of `neutral.py` and write its reply. `targets/` do the reverse for a provider.
"""

from stringzilla import contains

from broker.providers.deployments import Deployment
from broker.providers.request import ModelRequest

UNTRANSLATABLE = "untranslatable"
MARK = "YnJva2VyLXJlYXNvbmluZzE6"
"""Begins every signature that translation makes. It is "broker-reasoning1:" in base64."""


def for_deployment(request: ModelRequest, model: Deployment) -> ModelRequest:
    """The request in a format that this deployment takes. Raises `BrokerError` if that would change its meaning."""
    is_same = request.format.api in model.info.apis
    if is_same and not contains(request.bulk.get(request.format.turns_key, b""), MARK):
        return request
    from broker.providers.translation import call

    return call.without_our_reasoning(request) if is_same else call.Translation(request, model).request
