"""Sizes, rates and durations, as people type and read them."""

import math
import re
from typing import TYPE_CHECKING

from blockhaul.runtime.errors import UsageError

if TYPE_CHECKING:
    from zoneinfo import ZoneInfo

_NUMBER = r"\d{1,19}(?:\.\d{1,9})?"
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def parse_size(text: str) -> int:
    """K, KB and KiB all mean 1,024 bytes."""
    match = re.fullmatch(rf"({_NUMBER}) ?(?:([kmgtp])i?)?b?", text.strip().lower())
    if not match:
        raise UsageError(f"'{text}' is not a size; write it as 256K, 256KiB or 1.5G")
    return int(float(match[1]) * (1 << 10 * " kmgtp".index(match[2] or " ")))


def parse_rate(text: str) -> float:
    """In bytes a second, and infinite for `off`. Bytes count as in sizes, and bits in thousands."""
    spelled = text.strip().lower()
    # Other tools read a bare number as KiB a second.
    if re.search(r"[\d KMG]b(/s)?$|^[0.]*[1-9][\d.]*$", text.strip()):
        raise UsageError(f"'{text}' is unclear; write bytes as 20MiB/s and bits as 100Mbit/s")
    if bits := re.fullmatch(rf"({_NUMBER}) ?([kmgt]?)(?:bits?(?:/s)?|bps)", spelled):
        if "Bps" not in text:
            return _above_zero(text, float(bits[1]) * 1000 ** " kmgt".index(bits[2] or " ") / 8)
        spelled = spelled.removesuffix("ps")
    try:
        size = math.inf if spelled == "off" else parse_size(spelled.removesuffix("/s"))
    except UsageError:
        raise UsageError(f"'{text}' is not a rate; write it as 20MiB/s, 100Mbit/s or off") from None
    return _above_zero(text, size)


def parse_iops(text: str) -> float:
    if not re.fullmatch(rf"{_NUMBER}|off", spelled := text.strip().lower()):
        raise UsageError(f"'{text}' is not a count a second; write it as 500 or off")
    return math.inf if spelled == "off" else _above_zero(text, float(spelled))


def _above_zero(text: str, rate: float) -> float:
    if not rate:
        raise UsageError(f"a limit of '{text}' would stop the job; write off for no limit")
    return rate


def parse_cpus(text: str) -> float | frozenset[int]:
    """A count or a fraction, or else the numbers of cores."""
    spelled = text.replace(" ", "")
    if re.fullmatch(rf"{_NUMBER}|\.\d{{1,9}}", spelled):
        return int(spelled) if spelled.isdigit() else float(spelled)
    parts = [re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", part) for part in spelled.split(",")]
    runs = [range(int(part[1]), int(part[2] or part[1]) + 1) for part in parts if part]
    if len(runs) < len(parts) or not all(runs):
        raise UsageError(
            f"'{text}' is not a count such as 2 or 0.5, nor a list of cores such as 0-3,8 or 5-5"
        )
    return frozenset(core for run in runs for core in run)


def parse_duration(text: str) -> float:
    if re.search(r"\d ?M(?![sS])", text):
        raise UsageError(f"'{text}' is unclear; write minutes as 5m and a month as 30d")
    part, spelled = rf"({_NUMBER}) ?(ms|[smhdw]) ?", text.strip().lower()
    if spelled != "0" and not re.fullmatch(f"(?:{part}){{1,6}}", spelled):
        raise UsageError(f"'{text}' is not a duration; write it as 30s, 5m, 26h or 1d12h")
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(part, spelled))


def parse_percent(text: str) -> float:
    if not (match := re.fullmatch(rf"({_NUMBER}) ?%|(0)", text.strip())):
        raise UsageError(f"'{text}' is not a share; write it as 5%")
    return float(match[1] or 0)


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"):
        if size < 1024 or unit == "EiB":
            break
        size /= 1024
    return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"


def duration_text(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, seconds = divmod(int(seconds), 60)
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def parse_zone(name: str) -> "ZoneInfo":
    from zoneinfo import ZoneInfo  # slow to import

    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError, TypeError, ImportError, RecursionError):
        raise UsageError(
            f"there is no time zone {name!r:.80} here; write it as UTC or Europe/Berlin, "
            "and see that tzdata is installed"
        ) from None
