"""Reading the console, in Chromium."""

import re
from urllib.parse import quote

import pytest
from playwright.sync_api import Error, expect

from blockhaul.fleet.records import NewToken
from blockhaul.fleet.routes import JobQuery
from blockhaul.runtime.units import size_text
from tests.fleet.console.driving import (
    accessibility_faults,
    arrives,
    focused,
    go,
    press,
    refresh,
    rows,
)
from tests.support.sites import MARKUP, reaches, start_backup, volume_named

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("console")]


def test_a_shared_link_opens_after_signing_in_and_a_revoked_token_is_shut_out(fleet, visit):
    token = fleet.client.call("create-token", request=NewToken("brief", "viewer")).secret
    page = visit("spokes?q=alph", token=None)
    expect(focused(page)).to_have_id("token")
    page.keyboard.type("wrong\n")
    expect(page.get_by_role("alert")).to_contain_text("does not accept this token")
    assert accessibility_faults(page) == []
    page.get_by_label("Token").fill(f" {token} ")
    press(page, "Enter")
    expect(rows(page, "Spokes")).to_have_text([re.compile("^alpha")])
    page.reload()
    expect(page.get_by_role("searchbox")).to_have_value("alph")
    assert token not in page.url
    assert page.evaluate("[localStorage.length, document.cookie]") == [0, ""]
    fleet.client.call("revoke-token", "brief")
    refresh(page)
    expect(page.get_by_role("alert")).to_contain_text("revoked or has expired")
    assert page.evaluate("sessionStorage.length") == 0


def test_the_first_page_lists_problems_worst_first(visit):
    page = visit()
    expect(rows(page, "Problems").first).to_contain_text(re.compile("Overdue.*apart"))
    page.get_by_role("link", name=re.compile("^Failing")).click()
    expect(rows(page, "Problems").first).to_contain_text("cannot open rbd:vms/broken")
    expect(rows(page, "Problems").filter(has_text="Overdue")).to_have_count(0)
    assert page.url.endswith("?kind=failing")
    assert accessibility_faults(page) == []


def test_a_long_list_is_paged_searched_and_opened_by_keyboard(fleet, visit):
    names = [spoke.name for spoke in fleet.client.items("list-spokes")]
    page = visit()
    press(page, "g", "s")
    expect(page.locator(".pager")).to_contain_text("1–50 of 54")  # noqa: RUF001
    press(page, "]")
    expect(rows(page, "Spokes").locator("td:first-child")).to_have_text(names[50:])
    second_page = page.url
    press(page, "[")
    expect(rows(page, "Spokes")).to_have_count(50)
    press(page, "j", "j", "j", "k", "ArrowDown")
    expect(focused(page)).to_have_text(names[2])
    press(page, "Enter")
    arrives(page, names[2])
    page.go_back()
    expect(focused(page)).to_have_text(names[2])
    press(page, "/")
    page.keyboard.type("BETA")
    expect(rows(page, "Spokes")).to_have_count(1)
    page.keyboard.type("gj")  # in a field, these are letters
    expect(page.get_by_text("Nothing matches")).to_be_visible()
    expect(focused(page)).to_have_value("BETAgj")
    press(page, "Control+k")
    page.keyboard.type("alpha:we\n")
    arrives(page, "alpha:web")
    page.goto(second_page)
    page.reload()
    expect(rows(page, "Spokes")).to_have_count(4)
    page.get_by_role("link", name="First").click()
    page.get_by_role("link", name="region=north").click()
    expect(rows(page, "Spokes")).to_have_text([re.compile("^alpha")])


def test_a_refresh_leaves_the_focus_where_it_is(fleet, visit):
    page = visit("jobs?q=alpha%3Aweb")
    press(page, "j")
    link, count = focused(page).element_handle(), rows(page, "Jobs").count()
    reaches(fleet.client, start_backup(fleet.client, "alpha:web").id, "succeeded")
    refresh(page)
    expect(rows(page, "Jobs")).to_have_count(count + 1)
    assert link.evaluate("link => link === document.activeElement")
    assert link.evaluate("link => link.closest('tr').sectionRowIndex") == 1


def test_the_plots_show_each_backup_and_share_a_cursor(fleet, visit):
    volume = volume_named(fleet.client, "alpha:db")
    query = JobQuery(volume=volume.id, kind="backup")
    jobs = list(fleet.client.items("list-jobs", query))[::-1]
    page = visit(f"volumes/{volume.id}")
    change = page.get_by_role("slider", name="Change")
    heights = change.locator(".bar").evaluate_all("bars => bars.map(b => b.height.baseVal.value)")
    scales = [height / job.result.bytes_new for height, job in zip(heights, jobs, strict=True)]
    assert max(scales) == pytest.approx(min(scales), rel=0.01)
    change.focus()
    press(page, "Home", "ArrowRight")
    value, unit = change.get_attribute("aria-valuetext").split()[-2:]
    expected, expected_unit = size_text(jobs[1].result.bytes_new).split()
    assert (float(value), unit) == (pytest.approx(float(expected), abs=0.6), expected_unit)
    expect(page.get_by_role("slider", name="Duration")).to_have_attribute("aria-valuenow", "1")
    expect(page.get_by_role("link", name="Backup of")).to_have_attribute(
        "href", f"#/jobs/{jobs[1].id}"
    )
    stages = jobs[1].result.stages
    expect(page.locator(".stages .longest")).to_contain_text(max(stages, key=stages.get).title())
    page.emulate_media(color_scheme="dark")
    assert accessibility_faults(page) == []


def test_names_with_markup_stay_text_on_every_page(fleet, visit):
    volume = volume_named(fleet.client, f"{MARKUP}:{MARKUP}")
    failed = fleet.client.call("list-jobs", request=JobQuery(spoke=MARKUP, state="failed")).items[0]
    name = quote(MARKUP, safe="")
    page = visit("policies")
    for address, heading in {
        "": "Overview",
        f"spokes?q={name}": "Spokes",
        f"spokes/{name}": MARKUP,
        f"volumes?spoke={name}": "Volumes",
        f"volumes/{volume.id}": volume.name,
        "jobs": "Jobs",
        f"jobs/{failed.id}": f"Backup of {failed.volume_name}",
        "policies": "Policies",
        f"policies/{name}": MARKUP,
        "audit": "Audit log",
        f"jobs/{name}": "Job",
    }.items():
        go(page, address, heading)
        expect(page.locator("main")).to_contain_text(MARKUP)
        assert page.locator("main img, main b").count() == 0


def test_the_browser_refuses_to_parse_text_as_markup(visit, faults):
    page = visit(token=None)
    with page.expect_console_message(lambda said: "TrustedHTML" in said.text), pytest.raises(Error):
        page.evaluate("document.body.innerHTML = '<b>'")
    assert "TrustedHTML" in faults.pop()


def test_an_outage_keeps_the_last_data_and_says_how_old_it_is(visit):
    page = visit("spokes")
    page.route("**/api/**", lambda route: route.abort())
    refresh(page)
    expect(page.get_by_role("alert")).to_contain_text("does not answer. This is how things stood")
    expect(rows(page, "Spokes")).to_have_count(50)
    page.get_by_role("link", name=re.compile("^Online")).click()  # other filters, so other rows
    expect(page.get_by_role("alert")).to_contain_text("could not be loaded")
    expect(rows(page, "Spokes")).to_have_count(0)
    page.unroute("**/api/**")
    page.get_by_role("button", name="Try now").click()
    expect(rows(page, "Spokes")).to_have_count(50)
    for address, words in {
        "spokes/nobody": "no spoke 'nobody'",
        "spokes?after=%25zz": "link is not valid",
        "constructor": "no such page",
    }.items():
        page.evaluate("address => location.hash = `#/${address}`", address)
        expect(page.locator("main")).to_contain_text(words)


def test_a_browser_remembers_its_theme_its_keys_and_if_asked_its_token(fleet, visit):
    page = visit("policies", token=None)
    page.get_by_label("Stay signed in").check()
    page.get_by_label("Token").fill(fleet.viewer)
    press(page, "Enter")
    page.get_by_role("button", name="Theme").dblclick()
    press(page, "p", "?")
    page.get_by_label("single letters").uncheck()
    press(page, "Escape")
    expect(page.get_by_role("button", name="Paused")).to_be_visible()
    other = visit("policies", token=None, in_new_tab=True)
    arrives(other, "Policies")
    expect(other.locator("html")).to_have_css("color-scheme", "dark")
    press(other, "g", "s")
    assert other.url.endswith("policies")
    other.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    other.evaluate("localStorage.clear()")
    other.close()
    page.reload()


def test_quantities_read_well_at_their_edges(visit):
    cases = {
        "size(0)": "0 B",
        "size(1023.9 * 1024)": "1 MiB",
        "size(1.55 * 2 ** 40)": "1.6 TiB",
        "duration(0.25)": "250 ms",
        "duration(59.7)": "1 min",
        "duration(26 * 3600)": "26 h",
        "duration(3 * 86400 + 7300)": "3 d 2 h",
        "percent(0.999)": "99%",
        "percent(0.29)": "29%",
        "relative(0, 90_000)": "1 min ago",
        "relative(7_200_000, 0)": "in 2 h",
    }
    calls = ", ".join(f"format.{call}" for call in cases)
    script = f"import('./console/core/format.js').then(format => [{calls}])"
    assert dict(zip(cases, visit(token=None).evaluate(script), strict=True)) == cases
