"""Enrolling, the state directory, TLS and `--check`."""

import asyncio
import contextlib
import dataclasses
import json
import os
import ssl
import subprocess
import sys
from pathlib import Path

import aiohttp
import pytest
import trustme

from blockhaul import BlockhaulError, UsageError
from blockhaul.cli.main import main
from blockhaul.fleet import protocol
from blockhaul.fleet.spoke.identity import TOKEN_VARIABLE
from blockhaul.fleet.spoke.link import ShutOutError
from blockhaul.fleet.spoke.service import serve
from tests.fleet.spoke.fake_hub import QUICK, FakeHub, until
from tests.fleet.spoke.site import CONTENT, DISKS
from tests.support.minio import free_port
from tests.support.programs import require


def serving(site, hub, token_file=None, **changes):
    settings = dataclasses.replace(site.settings, timing=QUICK, **{"hubs": (hub.url,)} | changes)
    return serve(settings, token_file and str(token_file))


@contextlib.asynccontextmanager
async def running(*args, **changes):
    task = asyncio.create_task(serving(*args, **changes))
    yield
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


@pytest.mark.slow  # each start loads the system's certificates
def test_enrolment_survives_a_lost_reply_and_happens_once_for_each_token(site, monkeypatch):
    token = site.folder / "token"
    token.write_bytes(b"\xef\xbb\xbffirst\r\n")

    async def story():
        async with FakeHub().serving() as hub:
            with pytest.raises(UsageError, match="not enrolled"):
                await serving(site, hub)
            hub.refusals[protocol.ENROL] = 503, "unavailable"
            async with running(site, hub, token):
                await until(lambda: hub.refused)
            hub.refusals.clear()
            (left_by_a_kill := site.folder / "state/jobs/.blockhaul-partial-0").touch()
            async with running(site, hub, token):
                await until(lambda: hub.inventories)
                assert not left_by_a_kill.exists()
                with pytest.raises(BlockhaulError, match="another spoke is running"):
                    await serving(site, hub)
            assert len(set(hub.enrolments)) == 1
            assert hub.enrolments[0][0] == "first"
            assert hub.inventories[0].sources[0].name.startswith("site-a:")

            identity = site.folder / "state/identity.json"
            saved = identity.read_bytes()
            assert (identity.stat().st_mode & 0o077, b"first" in saved) == (0, False)
            hub.refusals[protocol.ENROL] = 401, "unauthorized"
            monkeypatch.setenv(TOKEN_VARIABLE, "second")
            with pytest.raises(ShutOutError, match="refused to enrol"):
                await serving(site, hub)
            assert (identity.read_bytes(), os.environ.get(TOKEN_VARIABLE)) == (saved, None)
            async with running(site, hub, token):  # the used token is still lying there
                await until(lambda: len(hub.inventories) == 2)

    asyncio.run(story())


def test_the_token_goes_only_to_a_hub_that_the_ca_file_vouches_for(site):
    ours, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    ours.issue_cert("127.0.0.1").configure_cert(context)
    ours.cert_pem.write_to_path(site.folder / "ours.pem")
    trustme.CA().cert_pem.write_to_path(site.folder / "other.pem")
    (token := site.folder / "token").write_text("secret")

    async def story():
        async with FakeHub().serving(context) as hub:
            with pytest.raises(ShutOutError, match="certificate is not trusted"):
                await serving(site, hub, token, ca_file=str(site.folder / "other.pem"))
            with pytest.raises(UsageError, match="PEM"):
                await serving(site, hub, token, ca_file=str(token))
            assert hub.enrolments == []
            async with running(site, hub, token, ca_file=str(site.folder / "ours.pem")):
                await until(lambda: hub.polls)

    asyncio.run(story())


@pytest.mark.slow
def test_check_lists_the_sources_and_opens_the_repositories(site, capsys):
    command = ["spoke", "--config", str(site.folder / "spoke.toml"), "--check", "--json"]
    assert main(command) == 1
    assert "repositories.main: " in json.loads(capsys.readouterr().out)["problems"][0]
    site.create().close()
    assert main(command[:-1]) == 0
    assert str(site.disk) in capsys.readouterr().out
    assert not (site.folder / "state").exists()


@pytest.mark.slow
def test_the_hub_is_reached_through_the_files_proxy(site):
    (token := site.folder / "token").write_text("secret")

    async def story():
        async with FakeHub().serving() as proxy:  # it answers for whichever host is asked for
            site.configure("", top=f'proxy = "{proxy.url}"\n')
            async with running(site, proxy, token, hubs=(f"http://127.0.0.1:{free_port()}",)):
                await until(lambda: proxy.polls)

    asyncio.run(story())


@pytest.mark.slow
def test_a_spoke_serves_its_own_metrics_also_while_the_hub_takes_no_report(site, repository):
    (token := site.folder / "token").write_text("secret")
    site.configure(DISKS, top=f'name-prefix = "site:"\nmetrics-listen = {(port := free_port())}\n')

    async def story():
        async with FakeHub().serving() as hub, running(site, hub, token):
            hub.refusals[protocol.REPORT] = 503, "unavailable"
            hub.order("a", site.backup_task())
            await until(lambda: hub.refused)
            async with aiohttp.request("GET", f"http://127.0.0.1:{port}/metrics") as reply:
                return (await reply.text()).splitlines()

    lines = (line.removeprefix("blockhaul_") for line in asyncio.run(story()) if line[0] != "#")
    found = {name: float(value) for name, value in (line.rsplit(" ", 1) for line in lines)}
    assert found['spoke_attempts_total{kind="backup",state="succeeded"}'] == 1
    assert (found["spoke_jobs_running"], found["spoke_reports_waiting"]) == (0, 1)
    assert found["spoke_last_contact_timestamp_seconds"] > 0
    assert found['bytes_total{kind="new"}'] == len(CONTENT)
    assert found[f'backup_last_success_timestamp_seconds{{name="site:{site.disk}"}}'] > 0


@pytest.mark.slow
def test_systemd_accepts_the_unit(tmp_path):
    require("systemd-analyze")
    shipped = Path(__file__).parents[3] / "deploy/systemd/blockhaul-spoke.service"
    unit = tmp_path / shipped.name
    unit.write_text(
        shipped.read_text().replace("ExecStart=blockhaul", f"ExecStart={sys.executable}")
    )
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert (done.returncode, "blockhaul" in done.stderr) == (0, False)
