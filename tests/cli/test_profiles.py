import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from blockhaul.cli.arguments import parse
from blockhaul.cli.profiles import profiled
from tests.cli.harness import CONTENT, REPO, flip_a_bit, spawn
from tests.observing.reading import Exposed
from tests.support.programs import require

SHIPPED = Path(__file__).parents[2] / "deploy/systemd"
DEFAULTS = '[defaults]\nrepository = "repo"\nkey-file = "key"\n'


def write(text, path="p.toml", defaults=DEFAULTS):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(f"{defaults}[profiles.p]\n{text}\n")
    Path(path).chmod(0o644)


def settings(*flags, config="p.toml", profile="p"):
    arguments = parse(["run", profile, *(["--config", str(config)] if config else []), *flags])
    with profiled(arguments):
        return arguments


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def run(cli, bare):
    return lambda *flags: bare("run", "p", "--config", "p.toml", *flags)


def names(cli):
    return sorted(each["name"].rpartition("/")[2] for each in cli("snapshots", "--json").json)


@pytest.mark.slow
def test_a_run_backs_up_forgets_and_prunes_only_its_own_names(run, cli):
    for _ in range(2):
        cli("backup", "disk", "--name", "db1")
    write('sources = "disk"\nname = "db[1]"\nkeep.last = 1\nprune.grace = 0')
    run()
    Path("disk").write_bytes(CONTENT[::-1])
    done = run("--json")
    assert (done.status, done.json["names"], done.json["failed"]) == (0, ["db[1]"], [])
    assert done.json["prune"]["snapshots_removed"] == 1
    assert names(cli) == ["db1", "db1", "db[1]"]
    assert cli("restore", "db[1]", "out").status == 0
    assert Path("out").read_bytes() == CONTENT[::-1]


@pytest.mark.slow
def test_a_name_whose_backup_failed_loses_no_snapshot(run, cli):
    for name in ("a.img", "b.img"):
        Path(name).write_bytes(b"data")
        cli("backup", name), cli("backup", name)
    Path("b.img").unlink()
    os.mkfifo("b.img")
    write('each = ["*.img", "none*"]\nkeep = { last = 1 }')
    done = run("--json")
    assert (done.status, done.json["status"]) == (1, 1)
    assert [Path(each["source"]).name for each in done.json["failed"]] == ["none*", "b.img"]
    assert names(cli) == ["a.img", "b.img", "b.img"]


@pytest.mark.slow
def test_rules_with_tags_leave_other_snapshots_of_the_name(run, cli):
    cli("backup", "disk", "--tag", "by-hand")
    write('sources = "disk"\ntags = ["t"]\nkeep = { last = 1, among-tags = ["t"] }')
    run(), run()
    assert [each["tags"] for each in cli("snapshots", "--json").json] == [["by-hand"], ["t"]]


def test_a_dry_run_changes_nothing_and_finds_a_missing_source(run, cli):
    cli("backup", "disk"), cli("backup", "disk")
    rest = 'pre-command = "touch hook"\nmetrics-file = "m.prom"\nkeep.last = 1'
    write(f'sources = "disk"\nprune.grace = 0\n{rest}')
    before = files()
    done = run("--dry-run")
    assert (done.status, files()) == (0, before)
    assert "would back up" in done.out
    assert "would forget" in done.out
    write('sources = "gone"')
    assert run("--dry-run").failed(1, "cannot open")


def test_a_dry_run_takes_no_new_name_for_a_glob(run, cli):
    cli("backup", "disk", "--name", "db1"), cli("backup", "disk", "--name", "db1")
    write('sources = "disk"\nname = "db[1]"\nkeep.last = 1')
    done = run("--dry-run", "--json")
    assert (done.status, done.json["forget"]["forgotten"]) == (0, [])


def test_an_unreadable_snapshot_of_the_name_is_damage(run, cli, saved):
    flip_a_bit("snapshots")
    write('sources = "disk"\nname = "db"\nkeep.last = 1')
    done = run("--json")
    assert (done.status, done.json["names"]) == (4, ["db"])
    assert [each["step"] for each in done.json["failed"]] == ["forget"]


def test_a_repository_that_does_not_open_is_a_failure_of_the_profiles_name(run):
    write('sources = "disk"\nname = "db"\nmetrics-file = "m.prom"')
    assert run("-r", "gone").status == 10
    assert Exposed("m.prom").last("failure", name="db") > 0
    assert Exposed("m.prom").last("failure", "command", command="run", profile="p") > 0


@pytest.mark.slow
def test_doctor_says_where_its_resources_come_from(cli):
    quota = "from blockhaul.runtime import machine; machine._cpu_quotas = lambda: [0.9]"
    flags = ("--duration", "10ms", "--memory", "200M", "--limit-iops", "900")
    done = spawn("doctor", "disk", *REPO, *flags, prelude=quota)
    assert re.search(r"cores +0.9 +from the cgroup.*\n +memory +200.0 MiB +as given", done.out)
    assert re.search(r"iops limit +900\n", done.out)
    assert "the bottleneck is" in done.out
    assert cli("doctor", "--config", "p.toml").failed(2, "give both")


def test_paths_and_hooks_count_from_the_file(cli, bare):
    defaults = '[defaults]\nrepository = "../repo"\nkey-file = "../key"\n'
    write('each = "*.img"\npre-command = "touch ran"', "e[t]c/p.toml", defaults)
    Path("e[t]c/a.img").write_bytes(b"data")
    assert bare("run", "p", "--config", "e[t]c/p.toml").status == 0
    assert names(cli) == ["a.img"]
    assert Path("e[t]c/ran").exists()


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("qcow2:a", "qcow2:HERE/a"),
        ("qmp:sock#node", "qmp:HERE/sock#node"),
        ("nbd+unix:///?socket=s", "nbd+unix:///?socket=HERE/s"),
        ("nbd+unix:///?socket=/s", "nbd+unix:///?socket=/s"),
        ("lvm:vg/lv", "lvm:vg/lv"),
    ],
)
def test_a_path_within_a_source_counts_from_the_file(bare, source, expected):
    write(f'sources = "{source}"')
    assert settings().sources == [expected.replace("HERE", os.getcwd())]


def test_flags_win_over_the_profile_and_that_over_the_defaults(bare):
    more = 'memory = "1G"\ncompression = 3\nrescan = true\njobs = 2\nprune = true\n'
    write(
        'sources = "disk"\ncompression = 5\nrescan = false\nprune = false', defaults=DEFAULTS + more
    )
    plain = settings()
    assert (plain.memory, plain.compression, plain.rescan, plain.prune) == (1 << 30, 5, False, None)
    given = settings("--memory", "200M", "--compression", "auto", "--password-file", "pw")
    assert (given.memory, given.compression, given.jobs) == (200 << 20, "auto", 2)
    assert (given.password_file, given.key_file) == ("pw", None)


def test_a_profiles_limits_and_metrics_file_reach_the_job(run, bare):
    write('sources = "disk"\nname = "db"\nmetrics-file = "m.prom"\nlimit-upload = "800Mbit/s"')
    assert run().status == 0
    assert 'name="db"' in Path("m.prom").read_text()
    found = bare("doctor", "--profile", "p", "--config", "p.toml", "--duration", "10ms", "--json")
    assert found.json["resources"]["limits"]["upload"] == 100_000_000
    assert found.json["source"]["size"] == len(CONTENT)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('limit_uplod = "1M"', "unknown key profiles.p.limit_uplod (did you mean limit-upload?)"),
        ("keep-daily = 7", "write it as keep.daily"),
        ("daily = 7", "belongs in a profile's keep table"),
        ("keep.tags = 7", "among-tags limits the rules"),
        ('password = "hunter2"', "a profile holds no secret"),
        ('s3.secret-access-key = "hunter2"', "a profile holds no secret"),
        ("name = 5", "profiles.p.name: it must be text"),
        ("tags = [1]", "profiles.p.tags: it must be text"),
        ('rescan = "yes"', "profiles.p.rescan: it must be true or false"),
        ("jobs = 1.5", "profiles.p.jobs: '1.5' is not a whole number"),
        ("jobs = true", "profiles.p.jobs: it must be a number"),
        ("jobs = 0", "profiles.p.jobs: the number of jobs must be 1 or more"),
        ('memory = "1M"', "profiles.p.memory: a job needs at least"),
        ('limit-read = "fast"', "profiles.p.limit-read: 'fast' is not"),
        ("compression = 99", "profiles.p.compression: compression must be"),
        ("keep.last = -1", "profiles.p.keep.last: "),
        ("keep = {}", "profiles.p.keep has no rule"),
        ("keep.last = 0", "profiles.p.keep has no rule"),
        ('keep = { last = 1, among-tags = "t" }', "none of the profile's tags"),
        ("cpus = 0", "profiles.p.cpus: the number of CPUs"),
        ("limit-upload = 100", "profiles.p.limit-upload: '100' is unclear"),
        ("keep = 7", "profiles.p.keep must be a table"),
        ("prune.grace = 3", "profiles.p.prune.grace: '3' is not a duration"),
        ('key-file = "k"\npassword-file = "p"', "keep one"),
        ("memory = 1G", "is not valid TOML"),
        ("[nightly]", "a profile starts with [profiles.nightly]"),
    ],
)
def test_a_wrong_key_or_value_is_named_before_anything_runs(bare, text, message):
    write(f'sources = "disk"\n{text}')
    done = bare("run", "p", "--config", "p.toml")
    assert done.failed(2, message)
    assert "hunter2" not in done.err


def test_a_slip_in_another_profile_is_only_warned_of(run, bare):
    write('sources = "disk"\n[profiles.nightly]\nsorces = "disk"')
    done = run()
    assert done.status == 0
    assert "profiles.nightly.sorces (did you mean sources?)" in done.err
    assert bare("run", "nighty", "--config", "p.toml").failed(2, "did you mean nightly?")


def test_a_bom_and_crlf_change_nothing(bare):
    write('sources = "disk"\npre-command = """\ntrue\ntrue"""')
    clean = settings()
    Path("p.toml").write_bytes(
        b"\xef\xbb\xbf" + Path("p.toml").read_bytes().replace(b"\n", b"\r\n")
    )
    assert settings() == clean


@pytest.mark.parametrize("place", ["p.toml", "."])
def test_a_file_that_others_can_change_may_hold_no_command(run, place):
    write('sources = "disk"\npre-command = "touch ran"')
    Path(place).chmod(0o777)
    assert run().failed(2, "chmod go-w")
    assert not Path("ran").exists()
    Path("p.toml").write_text(Path("p.toml").read_text().replace("pre-command", "name"))
    assert run().failed(0, "warning: others can write")


def test_the_file_is_looked_for_in_order(bare, monkeypatch):
    monkeypatch.setattr("blockhaul.runtime.settings_file.SYSTEM_FOLDER", os.path.abspath("etc"))
    assert bare("run", "p").failed(2, "give --config")
    for path in ("etc/profiles.toml", f"{os.environ['XDG_CONFIG_HOME']}/blockhaul/profiles.toml"):
        write('sources = "disk"', path)
        assert settings(config=None).config == os.path.abspath(path)
    write('sources = "disk"', "named.toml")
    monkeypatch.setenv("BLOCKHAUL_CONFIG", "named.toml")
    assert settings(config=None).config == os.path.abspath("named.toml")
    assert settings(config="etc/profiles.toml").config == os.path.abspath("etc/profiles.toml")


@pytest.mark.slow
def test_a_profiles_s3_settings_win_over_the_environment(bare, s3_location, monkeypatch):
    assert bare("init", "-r", s3_location, "--key-file", "key").status == 0
    keys = (f"{name.lower()} = {os.environ[name]}" for name in os.environ if "ACCESS_KEY" in name)
    Path("keys").write_text("\n".join(["[site]", *keys]))
    table = f'endpoint = "{os.environ["AWS_ENDPOINT_URL"]}"\nprofile = "site"'
    own = f'repository = "{s3_location}"\nsources = "disk"'
    write(f'{own}\n[profiles.p.s3]\n{table}\ncredentials-file = "keys"')
    monkeypatch.setenv("AWS_ENDPOINT_URL", "not an address")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert bare("run", "p", "--config", "p.toml").status == 0
    assert os.environ["AWS_SECRET_ACCESS_KEY"] == "wrong"


def test_the_shipped_example_parses(bare):
    Path("p.toml").write_text((SHIPPED / "profiles.toml").read_text())
    assert settings(profile="nightly").prune == {"max_unused": 10}
    assert settings(profile="database").keep["keep_daily"] == 7


def test_the_shipped_service_runs_a_command_that_exists():
    lines = (SHIPPED / "blockhaul@.service").read_text().splitlines()
    (start,) = (line for line in lines if line.startswith("ExecStart="))
    assert parse(start.replace("%i", "nightly").split()[1:]).profile == "nightly"


@pytest.mark.slow
def test_systemd_accepts_the_shipped_units(tmp_path):
    require("systemd-analyze")
    shutil.copy(SHIPPED / "blockhaul@.timer", tmp_path)
    service = (SHIPPED / "blockhaul@.service").read_text()
    installed = service.replace("ExecStart=blockhaul", f"ExecStart={sys.executable}")
    (tmp_path / "blockhaul@.service").write_text(installed)
    units = [tmp_path / f"blockhaul@nightly.{kind}" for kind in ("service", "timer")]
    done = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True)
    assert done.returncode == 0
    assert "blockhaul" not in done.stderr


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ('metrics-file = "m.prom"\ncpus = "1000-1001"', ()),
        ('metrics-file = "m.prom"\nkeep.last = 0', ()),
        ('metrics-file = "m.prom"\nmetrics-listen = "http"', ()),
        ("not TOML", ("--metrics-file", "m.prom")),
    ],
)
def test_a_run_that_is_refused_is_recorded_as_a_failure(run, text, flags):
    write(f'sources = "disk"\nname = "db"\n{text}')
    assert run(*flags).failed(2, "error: ")
    seen = Exposed("m.prom")
    assert seen.last("failure", "command", command="run", profile="p") > 0
    assert flags or seen.last("failure", name="db") > 0


def test_a_refusal_that_cannot_be_recorded_is_still_the_error(run):
    write('sources = "disk"\nmetrics-file = "missing/m.prom"\ncpus = "1000-1001"')
    assert run().failed(2, "error: --cpus names core 1000")


@pytest.mark.slow
def test_a_profile_works_in_a_locale_that_cannot_spell_it(cli):
    Path("disk").rename("dïsk")
    Path("p.toml").write_text(
        f'{DEFAULTS}[profiles."ñ"]\nsources = "dïsk"\nname = "bücher"\ntags = "é"\n'
        'metrics-file = "ü.prom"\nkeep.last = 1'
    )
    Path("p.toml").chmod(0o644)
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    for flags in (["--dry-run"], [], []):
        done = spawn("run", "ñ", "--config", "p.toml", *flags, env=ascii_only)
        assert (done.status, done.err) == (0, "")
    assert names(cli) == ["bücher"]
    assert Exposed("ü.prom").last("success", name="bücher") > 0
