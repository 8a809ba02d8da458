"""What the texts in a policy or a request mean. Each refusal names its field."""

import math
import re
from collections.abc import Callable
from typing import TypeVar

from msgspec.structs import asdict

from blockhaul.engine.rules import Keep
from blockhaul.fleet.hub.refusals import InvalidError
from blockhaul.fleet.policy import JobLimits, KeepRules
from blockhaul.fleet.protocol import Limits
from blockhaul.runtime import units
from blockhaul.runtime.errors import UsageError

_MOST_SECONDS = 100 * 365 * 86400
_MOST_BYTES = 1 << 60
_Value = TypeVar("_Value")


def duration(text: str, field: str, least: float = 0) -> float:
    seconds = parsed(units.parse_duration, text, field)
    if not least <= seconds <= _MOST_SECONDS:
        raise InvalidError(f"{field}: '{text}' is out of range; give {least:g}s to 100 years")
    return seconds


def percent(text: str, field: str) -> float:
    if (share := parsed(units.parse_percent, text, field)) > 100:
        raise InvalidError(f"{field}: '{text}' is more than all; give 0 to 100%")
    return share


def data_share(text: str | None, field: str) -> str | None:
    if text is None:
        return None
    of_all = re.fullmatch(r"([0-9]{1,3}(\.[0-9]+)?)%", text)
    part = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", text)
    if (of_all and 0 < float(of_all[1]) <= 100) or (part and 1 <= int(part[1]) <= int(part[2])):
        return text
    raise InvalidError(f"{field}: '{text}' is not a share of the data; write it as 10% or 2/7")


def limits(given: JobLimits) -> Limits:
    def rate(text: str | None, name: str) -> float | None:
        value = math.inf if text is None else parsed(units.parse_rate, text, f"limits.{name}")
        return None if math.isinf(value) else value

    memory = None
    if given.memory is not None:
        memory = parsed(units.parse_size, given.memory, "limits.memory")
        if not 0 < memory <= _MOST_BYTES:
            raise InvalidError(f"limits.memory: '{given.memory}' is out of range; try 1G")
    return Limits(
        upload=rate(given.upload, "upload"),
        download=rate(given.download, "download"),
        read=rate(given.read, "read"),
        cpus=given.cpus,
        memory=memory,
    )


def keep(given: KeepRules | None, field: str) -> Keep | None:
    if given is None:
        return None
    within = 0 if given.within is None else duration(given.within, f"{field}.within")
    rules = asdict(given)
    rules["within"] = within
    if not any(rules.values()):
        raise InvalidError(f"{field} would keep nothing; give it a rule such as daily = 7")
    return Keep(**rules)


def parsed(parse: Callable[[str], _Value], text: str, field: str) -> _Value:
    try:
        return parse(text)
    except UsageError as error:
        raise InvalidError(f"{field}: {error}") from None
