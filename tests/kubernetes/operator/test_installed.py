"""The extra `kubernetes`, with only its own dependencies. tests/packaging has the others."""

import pytest

from tests.packaging.installs import built, install, installer  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("kubernetes")]

IMPORT_THE_MOVER = """
import importlib, pkgutil, blockhaul.kubernetes.mover as mover
for module in pkgutil.iter_modules(mover.__path__):
    print(importlib.import_module(f"{mover.__name__}.{module.name}").__name__)
"""


def test_the_installed_operator_schedules(install, operator, tenants):  # noqa: F811
    extra = install("kubernetes")
    assert "mover.csi\n" in extra.ok("-c", IMPORT_THE_MOVER, program="python").out
    with extra.as_our_python():
        operator.start()
    home, template = tenants(), {"repository": "main", "pvcs": ["disk"]}
    home.make("Schedule", "yearly", schedule="0 0 1 1 *", timeZone="Asia/Tokyo", template=template)
    home.condition("Schedule", "yearly", "Ready", "Scheduled")
