"""Compression on links of four speeds. A docstring here is printed above the scenario's table."""

from pathlib import Path

from benchmarks.bench import Bench, Key, Samples
from benchmarks.files import MIB, fingerprint
from benchmarks.measure import Command
from benchmarks.relay import Line
from benchmarks.tools import Blockhaul, Kopia, Restic, Site

US = Blockhaul()
_STRIPE = MIB

# For each link: its Mbit/s, one stripe in how many of the image it gets, and the levels to beat.
_LINKS = {
    "10 Mbit/s": (10, 24, ("9", "14", "16", "19")),
    "100 Mbit/s": (100, 4, ("3", "7", "9", "12")),
    "1,000 Mbit/s": (1000, 1, ("-5", "-1", "1", "3")),
    "unlimited": (None, 1, ("off", "-7", "-3", "-1", "1", "3")),
}


class _PlainRestic(Restic):
    def backup(self, site: Site, source: Path, number: int) -> Command:
        return self._command(site, "backup", source)


class _PlainKopia(Kopia):
    def init(self, site: Site) -> list[Command]:
        return super().init(site)[:1]  # and no policy


def levels(bench: Bench) -> Samples:
    """`--compression auto` and fixed levels, to MinIO through a relay that all connections share.
    At 100 Mbit/s the source is every fourth MiB of the image of /usr, at 10 every 24th, and
    otherwise all of it. The unlimited link has no relay."""
    for case, (megabits, one_in, fixed) in _LINKS.items():
        source = stripes(bench.workloads.usr(), one_in, bench.scratch / "stripes.img")
        for level in bench.rotated(["auto", *fixed]):
            line = megabits and Line(rate=megabits * 1e6 / 8)
            with bench.trial(US, s3=True, line=line) as trial:
                yield Key(case, "backup", level), trial.backup(source, f"--compression={level}")
                if level == "auto":
                    if line:
                        line.rate = None
                    trial.restore(fingerprint(source))


def slow_link(bench: Bench) -> Samples:
    """The whole image of /usr at 100 Mbit/s, with every tool at its defaults."""
    for tool in bench.in_turn(US, _PlainRestic(), _PlainKopia()):
        with bench.trial(tool, s3=True, line=Line(rate=100e6 / 8)) as trial:
            yield Key("usr", "backup", tool.label), trial.backup(bench.workloads.usr())


def stripes(image: Path, one_in: int, path: Path) -> Path:
    if one_in == 1:
        return image
    with image.open("rb") as source, path.open("wb") as target:
        for offset in range(0, image.stat().st_size, one_in * _STRIPE):
            source.seek(offset)
            target.write(source.read(_STRIPE))
    return path
