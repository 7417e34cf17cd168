"""What a person does in a browser to sign in, over plain HTTP, and a real identity provider to do it at."""

import json
import re
import subprocess
from contextlib import contextmanager
from html import unescape

import httpx2

from tests.support import SUPPORT, eventually, need

DEVICE_GRANT = "urn:ietf:params:oauth:grant-type:device_code"


def browser(broker, principal=None):
    client = httpx2.Client(base_url=broker.url, trust_env=False, timeout=60, follow_redirects=True)
    if principal:
        client.post("/sign-in", data={"key": broker.key(principal)}).raise_for_status()
    return client


def send_form(client, path, **fields):
    csrf = re.search(r'name="csrf" value="(\w+)"', client.get("/account").text)[1]
    return client.post(path, data={"csrf": csrf, **fields})


def link(page, words):
    return unescape(re.search(rf'href="([^"]+)">{words}', page.text)[1])


def through_provider(client, page, name):
    """From a page that offers single sign-on, to the page that follows it."""
    page = client.get(link(page, "Continue with single sign-on"))
    return client.post(page.url, data={"login": name}) if "/interaction/" in page.url.path else page


def reconfigure(broker, **sections):
    loaded = broker.services.runtime
    broker.config_path.write_text(json.dumps(json.loads(broker.config_path.read_text()) | sections))
    eventually(lambda: broker.services.runtime is not loaded)


@contextmanager
def identity_provider(broker, groups):
    """Gives the broker single sign-on. Yields its `oidc` settings, and the provider's process."""
    need(None if (SUPPORT / "oidc" / "node_modules").exists() else "Run `npm ci` in tests/support/oidc.")
    command = ["node", "browser_provider.js", f"{broker.url}/sign-in/callback"]
    with subprocess.Popen(command, cwd=SUPPORT / "oidc", stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        issuer = next(line for line in process.stdout if line.startswith(b"http")).decode().strip()
        client = {"client_id": "console", "client_secret": "made up:+secret"}
        oidc = {"issuer": issuer, "audience": "urn:broker", "groups": groups} | client
        reconfigure(broker, oidc=oidc)
        yield oidc, process


def oauth(broker, name, **form):
    return httpx2.post(f"{broker.url}/oauth/{name}", data=form, trust_env=False, timeout=60)


def confirm(client, user_code, person=None, decision="approve"):
    page = client.get("/device", params={"user_code": user_code})
    if person:
        page = through_provider(client, page, person)
    assert "Sign it in" in page.text, page.text
    send_form(client, "/device", user_code=user_code, decision=decision).raise_for_status()


def sign_in_device(broker, client, person=None):
    """Returns its tokens. `person` is a name at the identity provider."""
    started = oauth(broker, "device_authorization", surface="claude_code").json()
    confirm(client, started["user_code"], person)
    return oauth(broker, "token", grant_type=DEVICE_GRANT, device_code=started["device_code"]).raise_for_status().json()


def bearer(tokens):
    return {"Authorization": f"Bearer {tokens['access_token']}"}
