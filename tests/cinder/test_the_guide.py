"""docs/guides/cinder.md, as written, with OpenStack's own client."""

import configparser
from pathlib import Path

import pytest

from tests.manual.reader import following, on_s3, recover
from tests.support.cinder import BLOCKHAUL, file_content
from tests.support.programs import require
from tests.support.volumes import noise

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("cinder"), pytest.mark.timeout(900)]

MIB = 1 << 20


def test_the_guide(cloud, cinder, api, cinder_python, minio, tmp_path, monkeypatch):
    def only(kind, name):
        [found] = api.call("GET", f"{kind}s?name={name}")[f"{kind}s"]
        return api.expect(kind, found["id"])["id"]

    require(client := str(Path(cinder_python).with_name("openstack")))
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/openstack").symlink_to(client)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    monkeypatch.setenv("OS_AUTH_TYPE", "admin_token")  # there is no Keystone
    monkeypatch.setenv("OS_TOKEN", f"admin:{api.project}")
    monkeypatch.setenv("OS_ENDPOINT", f"http://127.0.0.1:{cinder.port}/v3/")
    monkeypatch.setenv("CEPH_CONF", str(cinder.ceph.conf))
    minio.configure(monkeypatch)
    location = f"s3://{cloud.bucket}/blockhaul"  # that of the other tests' backups
    replacements = on_s3(cloud.proxy, cloud.bucket)
    del replacements["s3://backups"]
    replacements |= {
        "s3://backups/cinder": location,
        "/var/lib/cinder": cinder.key_file.parent,
        "PROJECT-ID": api.project,
        "rbd:volumes/": "rbd:rbd/",
    }
    volume = api.volume(name="db")
    cinder.write(volume, MIB, noise(3 * MIB))
    expected = cinder.content(volume)

    with following("guides/cinder.md", tmp_path, replacements) as reader:
        settings = configparser.ConfigParser(default_section="")
        settings.read_string(*reader.take("Switch the driver", "ini"))
        assert dict(settings["DEFAULT"]) == {"backup_driver": BLOCKHAUL}
        cloud.switch(**settings["blockhaul"])
        reader.run("Back up")
        backup = only("backup", "db-monday")
        reader.run("Restore")
        assert cinder.content(only("volume", "db-restored")) == expected
        reader.run("Check it without Cinder")

    repository, name = f"{location}/projects/{api.project}", f"cinder:{volume}/{backup}"
    found = recover(tmp_path / "new", minio, repository, cinder.key_file, name)
    assert file_content(found / volume) == expected
