"""Sizes and durations, as people type and read them."""

import re
from argparse import ArgumentTypeError

_NUMBER = r"\d{1,19}(?:\.\d{1,9})?"
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def parse_size(text: str) -> int:
    """K, KB and KiB all mean 1,024 bytes."""
    match = re.fullmatch(rf"({_NUMBER}) ?(?:([kmgtp])i?)?b?", text.strip().lower())
    if not match:
        raise ArgumentTypeError(f"'{text}' is not a size; write it as 256K, 256KiB or 1.5G")
    return int(float(match[1]) * (1 << 10 * " kmgtp".index(match[2] or " ")))


def parse_duration(text: str) -> float:
    if re.search(r"\d ?M(?![sS])", text):
        raise ArgumentTypeError(f"'{text}' is unclear; write minutes as 5m and a month as 30d")
    part, spelled = rf"({_NUMBER}) ?(ms|[smhdw]) ?", text.strip().lower()
    if spelled != "0" and not re.fullmatch(f"(?:{part}){{1,6}}", spelled):
        raise ArgumentTypeError(f"'{text}' is not a duration; write it as 30s, 5m, 26h or 1d12h")
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(part, spelled))


def parse_percent(text: str) -> float:
    if not (match := re.fullmatch(rf"({_NUMBER}) ?%|(0)", text.strip())):
        raise ArgumentTypeError(f"'{text}' is not a share; write it as 5%")
    return float(match[1] or 0)


def parse_compression(text: str) -> str | int:
    return int(text) if re.fullmatch(r"-?\d{1,9}", text) else text.lower()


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
