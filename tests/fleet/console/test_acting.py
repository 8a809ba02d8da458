"""Changing things from the console, in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from blockhaul.fleet.protocol import Restore
from blockhaul.fleet.routes import JobQuery
from tests.fleet.console.driving import (
    accessibility_faults,
    arrives,
    focused,
    go,
    press,
    refresh,
    rows,
)
from tests.support.sites import reaches, start_backup, volume_named

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("console")]


def jobs(fleet, **filters):
    return list(fleet.client.items("list-jobs", JobQuery(**filters)))


def test_a_backup_whose_reply_is_lost_starts_once(fleet, visit):
    volume = volume_named(fleet.client, "alpha:new")
    page = visit(f"volumes/{volume.id}")
    expect(page.get_by_text("It has never been backed up")).to_be_visible()
    expect(page.get_by_role("button", name="Restore")).to_have_count(0)
    page.route("**/api/v1/jobs", lambda route: (route.fetch(), route.abort()), times=1)
    press(page, "b", "Enter")
    expect(page.get_by_role("dialog")).to_contain_text("The hub does not answer")
    press(page, "Enter")
    expect(page.get_by_role("dialog")).to_have_count(0)
    [job] = jobs(fleet, volume=volume.id)
    reaches(fleet.client, job.id, "succeeded")
    refresh(page)
    expect(page.get_by_role("slider", name="Size")).to_have_attribute(
        "aria-valuetext", re.compile("40 GiB")
    )
    press(page, "d", "Enter")
    rows(page, "Jobs").get_by_role("link", name="Drill").click()
    reaches(fleet.client, jobs(fleet, volume=volume.id, kind="drill")[0].id, "succeeded")
    refresh(page)
    expect(page.locator("main")).to_contain_text("every block matched its hash")


def test_a_running_job_shows_its_progress_and_only_an_admin_can_act(fleet, visit):
    job = start_backup(fleet.client, "alpha:slow")
    page = visit("jobs?state=active", token=fleet.viewer)
    expect(rows(page, "Jobs")).to_contain_text(["40% of 10 GiB"])  # by the page's own timer
    expect(page.get_by_role("link", name="Audit")).to_have_count(0)
    for address, heading in {
        "": "Overview",
        f"jobs/{job.id}": "Backup of alpha:slow",
        f"volumes/{volume_named(fleet.client, 'alpha:db').id}": "alpha:db",
        "spokes/alpha": "alpha",
        "policies/gold": "gold",
    }.items():
        go(page, address, heading)
        press(page, "j", "b", "r", "d", "c", "x")
        assert page.locator("main button, dialog").count() == 0
    go(page, "audit", "Audit log")
    expect(page.get_by_role("alert")).to_contain_text("This page is for admins")

    page = visit("jobs?state=active")
    press(page, "j", "c", "Enter")  # the safe button has the focus
    expect(page.get_by_role("dialog")).to_have_count(0)
    expect(focused(page)).to_have_text("Backup")
    assert not fleet.client.job(job.id).cancelling
    press(page, "c", "Tab", "Enter")
    expect(page.get_by_role("dialog")).to_have_count(0)
    reaches(fleet.client, job.id, "cancelled")
    refresh(page)
    expect(page.get_by_text("Nothing matches")).to_be_visible()
    expect(page.locator("main")).to_be_focused()


def test_a_restore_says_what_it_overwrites_and_needs_the_target_typed(fleet, visit):
    volume = volume_named(fleet.client, "alpha:db")
    oldest = jobs(fleet, volume=volume.id, kind="backup")[-1]
    page = visit(f"volumes/{volume.id}")
    rows(page, "Jobs").last.get_by_role("button", name="Restore").click()
    dialog = page.get_by_role("dialog")
    page.keyboard.type("rbd:vms/db")
    dialog.get_by_label("On the spoke").fill("apart")
    press(page, "Enter")
    expect(dialog.get_by_role("alert")).to_contain_text(
        "does not have the repository s3://backups/all"
    )
    dialog.get_by_label("On the spoke").fill("beta")
    expect(dialog).to_contain_text("beta allows rbd:vms/*")
    press(page, "Enter")
    expect(dialog.get_by_role("alert")).to_contain_text("That target exists on beta")
    dialog.get_by_label("Overwrite").check()
    dialog.get_by_role("button", name="Review").click()
    expect(dialog).to_contain_text("It is the volume beta:db (40 GiB). It has never been backed up")
    assert accessibility_faults(page) == []
    dialog.get_by_role("button", name="Back").click()
    expect(dialog.get_by_label("Target", exact=True)).to_have_value("rbd:vms/db")
    press(page, "Enter")
    expect(dialog.get_by_label("Type the target")).to_be_focused()
    page.keyboard.type("rbd:vms/d\n")
    expect(dialog.get_by_role("alert")).to_contain_text("That is not the target")
    assert jobs(fleet, kind="restore") == []
    page.keyboard.type("b\n")
    arrives(page, "Restore of alpha:db")
    [job] = jobs(fleet, kind="restore")
    assert job.spoke_name == "beta"
    assert job.task == Restore("shared", oldest.result.snapshot, "rbd:vms/db", overwrite=True)

    go(page, f"volumes/{volume.id}", "alpha:db")
    press(page, "r")
    page.keyboard.type("rbd:other/db\n")
    expect(dialog.get_by_role("alert")).to_contain_text("does not allow that target")
    dialog.get_by_label("Target", exact=True).fill("rbd:vms/copy")
    press(page, "Enter")
    expect(dialog).to_contain_text("Nothing is overwritten")
    press(page, "Enter")
    arrives(page, "Restore of alpha:db")
    newest = volume.last_snapshot
    assert jobs(fleet, kind="restore")[0].task == Restore("main", newest, "rbd:vms/copy")


def test_a_failure_is_dismissed_and_a_policy_is_run(fleet, visit):
    page = visit("overview?q=broken-too")
    press(page, "j", "x", "Enter")
    expect(page.get_by_text("Nothing matches")).to_be_visible()
    assert volume_named(fleet.client, "alpha:broken-too").error is None
    go(page, "policies/gold", "gold")
    expect(page.locator("main")).to_contain_text("daily 7")
    before = len(jobs(fleet, policy="gold"))
    press(page, "b", "Enter")
    expect(page.get_by_role("dialog")).to_have_count(0)
    started = jobs(fleet, policy="gold")
    assert len(started) == before + 1
    reaches(fleet.client, started[0].id, "succeeded")


def test_the_last_snapshot_is_offered_when_the_history_has_dropped_its_job(fleet, visit):
    volume, page = volume_named(fleet.client, "alpha:db"), visit("policies")
    none = {"items": [], "next": None, "total": 0}
    page.route("**/api/v1/jobs?*", lambda route: route.fulfill(json=none))
    go(page, f"volumes/{volume.id}", "alpha:db")
    expect(page.get_by_text("older than the hub's history")).to_be_visible()
    press(page, "r")
    page.keyboard.type("rbd:vms/old\n")
    expect(page.get_by_role("dialog")).to_contain_text("Nothing is overwritten")
    press(page, "Enter")
    arrives(page, "Restore of alpha:db")
    task = jobs(fleet, kind="restore")[0].task
    assert task == Restore("main", volume.last_snapshot, "rbd:vms/old")
