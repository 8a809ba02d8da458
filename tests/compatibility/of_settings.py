"""The keys of every file of settings, and what lies in cinder.conf and Cinder's database."""

import ast

from blockhaul.cli.profile_file import TABLES, flags_of
from blockhaul.engine.prices import Prices
from blockhaul.export.nvme.layout import SubsystemEntry
from blockhaul.fleet.policy import Policy
from blockhaul.fleet.records import NewJob
from blockhaul.fleet.spoke import file as spoke
from blockhaul.gateway import tenants
from blockhaul.kubernetes.operator import enrolment
from tests.compatibility.of_commands import SOURCE, of_flag
from tests.compatibility.record import entry
from tests.compatibility.schemas import Walk, of_struct

_TABLES = {
    "spoke.toml": spoke.SpokeFile,
    "spoke.toml.repositories.*": spoke.RepositoryTable,
    "an operator's spoke.toml": enrolment.SpokeFile,
    "[[policy]]": Policy,
    "[[job]]": NewJob,
    "[tenants.*]": tenants._Entry,
    "[[subsystems]]": SubsystemEntry,
    "prices.toml": Prices,
}


def surface():
    found = {}
    for table in ("", *TABLES):
        heading = f"[profiles.*{'.' * bool(table)}{table}] takes"
        found[heading] = {key: of_flag(flag) for key, flag in flags_of(table).items()}
    for path, kind in _TABLES.items():
        schema, definitions = of_struct(kind)
        Walk(found, "takes", definitions).types(schema, path)
    return found | {
        "cinder.conf's [blockhaul] takes": dict(_cinder_options()),
        "a Cinder backup's service_metadata takes": dict(_cinder_metadata()),
    }


def _cinder_options():
    """From the source, which only Cinder's own environment can import."""
    for call in ast.walk(ast.parse((SOURCE / "cinder/options.py").read_text())):
        if isinstance(call, ast.Call) and getattr(call.func, "attr", "").endswith("Opt"):
            given = {each.arg: each.value for each in call.keywords}
            choices = ast.literal_eval(given["choices"]) if "choices" in given else ()
            kinds = [repr(choice) for choice, _ in choices] or [call.func.attr]
            default = ast.unparse(given["default"]) if "default" in given else None
            optional = "required" not in given
            yield call.args[0].value, entry(*kinds, optional=optional, default=default)


def _cinder_metadata():
    module = ast.parse((SOURCE / "cinder/rows.py").read_text())
    [kept] = (each for each in module.body if getattr(each, "name", "") == "Kept")
    for field in (each for each in kept.body if isinstance(each, ast.AnnAssign)):
        yield field.target.id, entry(optional=field.value is not None)
