"""The custom resources that users write, and the chart's values."""

import json

import yaml

from tests.compatibility.of_commands import SOURCE
from tests.compatibility.record import entry
from tests.compatibility.schemas import Walk

_CHART = SOURCE / "kubernetes/chart"
_INTERNAL = ("Move",)  # from the operator to its movers


def surface():
    found = {}
    for path in sorted(_CHART.glob("crds/*.yaml")):
        definition = yaml.load(path.read_text(), yaml.CSafeLoader)["spec"]
        names = definition["names"]
        for version in definition["versions"] if names["kind"] not in _INTERNAL else ():
            kind = f"{version['name']}/{names['kind']}"
            spellings = (f"{names['plural']}.{definition['group']}", *names.get("shortNames", ()))
            found[f"{kind} gives"] = dict.fromkeys((definition["scope"], *spellings), entry())
            parts = version["schema"]["openAPIV3Schema"]["properties"]
            Walk(found, "takes").types(parts["spec"], f"{kind}.spec")
            Walk(found, "gives").types(parts["status"], f"{kind}.status")
    Walk(found, "takes").types(json.loads((_CHART / "values.schema.json").read_text()), "values")
    return found
