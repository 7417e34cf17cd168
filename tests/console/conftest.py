import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from tests.support import need

AXE = Path(__file__).parent / "axe" / "node_modules" / "axe-core" / "axe.min.js"


# Not for the whole session: Playwright keeps an event loop running, which async tests could not share.
@pytest.fixture(scope="module")
def browser():
    need(None if shutil.which("chromium") else "Chromium is missing. Run `apt install chromium`.")
    need(None if AXE.exists() else "axe-core is missing. Run `npm ci` in tests/console/axe.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser, request):
    """Fails the test on any error in the page, but for the refusals that the test has asked for."""
    with browser.new_context(**getattr(request, "param", {})) as context:
        page, errors = context.new_page(), []
        page.refusals = 0
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("dialog", lambda asked: asked.accept() if asked.type == "confirm" else errors.append(asked.message))
        yield page
    assert [error for error in errors if "status of 4" not in error] == []
    assert len(errors) == page.refusals, errors
