"""Quantities as the values of flags: argparse names the flag only for its own kind of error."""

import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from typing import TypeVar

from blockhaul.runtime import units
from blockhaul.runtime.errors import UsageError

_Value = TypeVar("_Value")


def flag_type(parse: Callable[[str], _Value]) -> Callable[[str], _Value]:
    def parse_flag(text: str) -> _Value:
        try:
            return parse(text)
        except UsageError as error:
            raise ArgumentTypeError(str(error)) from None

    return parse_flag


parse_size = flag_type(units.parse_size)
parse_rate = flag_type(units.parse_rate)
parse_iops = flag_type(units.parse_iops)
parse_cpus = flag_type(units.parse_cpus)
parse_duration = flag_type(units.parse_duration)
parse_percent = flag_type(units.parse_percent)


def parse_compression(text: str) -> str | int:
    return int(text) if re.fullmatch(r"-?\d{1,9}", text) else text.lower()
