"""The parts of the surface. Each has a module that finds it, and a file that records it."""

import importlib
from pathlib import Path

from tests.compatibility.record import from_text, to_text

AREAS = ("api", "commands", "documents", "hub", "settings", "kubernetes", "metrics")
FOLDER = Path(__file__).with_name("promised")


def present(area):
    """It has been through the text, so that the two compare alike."""
    return from_text(to_text(importlib.import_module(f"tests.compatibility.of_{area}").surface()))


def promised(area):
    return from_text((FOLDER / f"{area}.txt").read_text())
