import os

import pytest

from tests.support.clouds import Cloud

KEPT_VARIABLES = ("PATH", "TMPDIR", "LANG", "BROKER_TEST", "PYTEST")
# Each of these would ask a metadata address.
CHAINS = (
    "botocore.credentials.CredentialResolver.load_credentials",
    "google.auth.default",
    "azure.identity.DefaultAzureCredential",
)


@pytest.fixture
def cloud(provider, monkeypatch, tmp_path):
    """With an environment in which the clouds' libraries find nothing of this machine's."""
    for name in [name for name in os.environ if not name.startswith(KEPT_VARIABLES)]:
        monkeypatch.delenv(name)
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")

    def refuse(*_, **__):
        raise LookupError("no credential chain runs in a test")

    for chain in CHAINS:
        monkeypatch.setattr(chain, refuse)
    with Cloud(provider) as cloud:
        yield cloud
