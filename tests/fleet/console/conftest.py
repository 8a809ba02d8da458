import shutil
from types import SimpleNamespace

import pytest

from blockhaul.fleet.client import HubClient
from blockhaul.fleet.policy import KeepRules, Policy, Selector
from blockhaul.fleet.records import ApplyPolicies, NewToken
from blockhaul.fleet.simulation.site import invent_site
from tests.support.hub import running_hub
from tests.support.programs import require
from tests.support.sites import (
    MARKUP,
    PATIENCE,
    SMOOTH,
    connected_sites,
    reaches,
    site,
    start_backup,
)

SITES = [
    site("alpha", "db", "web", "slow", "broken", "broken-too", "new", labels={"region": "north"}),
    site("beta", "db", repository="shared"),
    site("apart", "db", location="s3://elsewhere/all"),
    site(
        MARKUP,
        MARKUP,
        f"broken{MARKUP}",
        labels={MARKUP: MARKUP},
        version=MARKUP,
        targets=(MARKUP,),
        commands=(MARKUP,),
    ),
    *(invent_site(SMOOTH, "sim-", number, sources=1, slots=1) for number in range(50)),
]
YEARLY = {"repository": "main", "schedule": "0 0 29 2 *"}
POLICIES = (
    Policy(
        "gold",
        select=Selector(("alpha",), sources=("*/db",)),
        objective="26h",
        keep=KeepRules(daily=7),
        **YEARLY,
    ),
    Policy("strict", select=Selector(("apart",)), objective="1s", **YEARLY),
    Policy(MARKUP, select=Selector(spoke_labels={MARKUP: MARKUP}), tags=(MARKUP,), **YEARLY),
)


@pytest.fixture(scope="session")
def fleet(tmp_path_factory):
    """A real hub with 54 spokes, a few snapshots and a few problems."""
    with running_hub(tmp_path_factory.mktemp("hub")) as hub:
        client = HubClient(hub.url, hub.token)
        with connected_sites(client, SITES):
            client.call("apply-policies", request=ApplyPolicies(POLICIES))
            names = [*["alpha:db"] * 3, "alpha:web", "alpha:broken", "alpha:broken-too"]
            for name in *names, f"{MARKUP}:{MARKUP}", f"{MARKUP}:broken{MARKUP}":
                reaches(client, start_backup(client, name).id, "succeeded", "failed")
            viewer = client.call("create-token", request=NewToken(f"viewer {MARKUP}", "viewer"))
            yield SimpleNamespace(url=hub.url, client=client, admin=hub.token, viewer=viewer.secret)


@pytest.fixture(scope="module")
def browser():
    """Not for the session, since Playwright's event loop would be in other tests' way."""
    require("chromium")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=PATIENCE * 1000)
    flags = [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-gpu",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        "--no-proxy-server",
    ]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        yield browser.new_context(viewport={"width": 1280, "height": 800}, reduced_motion="reduce")
        browser.close()


@pytest.fixture(scope="module")
def faults(browser, fleet):
    """Scripts' errors, breaches of the policy, alerts, and requests to anywhere but the hub."""
    found = []

    def note(message):
        if message.type == "error" and "Failed to load resource" not in message.text:
            found.append(message.text)

    browser.set_default_timeout(PATIENCE * 1000)
    browser.on("console", note)
    browser.on("weberror", lambda fault: found.append(fault.error))
    browser.on("dialog", found.append)
    browser.on("request", lambda asked: asked.url.startswith(fleet.url) or found.append(asked.url))
    return found


@pytest.fixture
def visit(browser, fleet, faults):
    """Signs in at an address. One tab serves many tests, since a new one is slow to open."""

    def visit(address="", token=fleet.admin, in_new_tab=False):
        page = browser.pages[0] if browser.pages and not in_new_tab else browser.new_page()
        if page.url != "about:blank":
            page.unroute_all()
            page.evaluate("import('./console/core/session.js').then(each => each.signOut())")
        page.goto(f"{fleet.url}/#/{address}")
        if token:
            page.get_by_label("Token").fill(token)
            page.keyboard.press("Enter")
            page.locator("main[aria-busy=false]").wait_for()
        return page

    faults.clear()
    yield visit
    assert not faults
