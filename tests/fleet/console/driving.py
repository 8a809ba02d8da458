"""What the browser tests do to a page."""

from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect


def go(page, address, heading):
    page.evaluate("address => location.hash = `#/${address}`", address)
    arrives(page, heading)


def arrives(page, heading):
    expect(page.locator("main[aria-busy=false] h1")).to_have_text(heading)


def refresh(page):
    """As when the tab comes back into view, which saves waiting for the timer."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def rows(page, table):
    return page.locator(f"table[aria-label='{table}'] tbody tr")


def focused(page):
    return page.locator(":focus")


def accessibility_faults(page):
    found = Axe().run(page).response["violations"]
    return [(each["id"], [node["html"] for node in each["nodes"]][:3]) for each in found]
