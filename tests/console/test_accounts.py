"""Signing a device in, connecting an account and ending a sign-in, in real Chromium."""

from playwright.sync_api import expect

from tests.console.test_browser import check, press, sign_in
from tests.support import oauth_server
from tests.support.sign_in import DEVICE_GRANT, bearer, identity_provider, oauth


def test_a_person_signs_in_a_device_and_connects_and_an_admin_ends_the_sign_in(start, page):
    with oauth_server.serving() as accounts:
        broker = start(connectors={"notes": {"url": f"{accounts.url}/mcp", "oauth": True}})
        with identity_provider(broker, {"Finance": ["team:support", "team:shop"]}):
            started = oauth(broker, "device_authorization", surface="claude_code").json()
            page.goto(started["verification_uri"])
            press(page, "Continue with single sign-on", "link")
            page.locator("[name=login]").fill("alice")
            press(page, "Go on")
            page.get_by_label("The code in your terminal").fill(started["user_code"].lower())
            press(page, "Continue")
            expect(page.get_by_text("Claude Code")).to_be_visible()
            page.get_by_label("The team that pays").select_option("support")
            check(page)
            press(page, "Sign it in")
            expect(page.get_by_role("status").first).to_contain_text("The device is signed in")
            tokens = oauth(broker, "token", grant_type=DEVICE_GRANT, **started).json()

            press(page, "Connect", "link")
            page.locator("[name=name]").fill("alice")
            press(page, "Allow")
            expect(page.get_by_role("button", name="Disconnect")).to_be_visible()
            check(page)

            sign_in(page, broker, "admin", "/admin/people")
            alice = page.get_by_role("row").filter(has_text="oidc:alice")
            expect(alice).to_contain_text("shop, support")
            check(page)
            assert broker.client("app").get("/v1/me", headers=bearer(tokens)).is_success
            alice.locator(".split", has_text="Claude Code").get_by_role("button", name="End").click()
            expect(alice).not_to_contain_text("Claude Code")
            assert broker.client("app").get("/v1/me", headers=bearer(tokens)).status_code == 401
