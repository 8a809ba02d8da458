"""A JSON Schema as a surface. Its bounds and patterns are not recorded."""

import json

import msgspec

from tests.compatibility.record import entry


def of_struct(kind):
    """The schema of a msgspec type, and the definitions that it refers to."""
    (schema,), definitions = msgspec.json.schema_components([kind], ref_template="#/{name}")
    return schema, definitions


class Walk:
    """It adds a heading to `found` for each object that it meets.

    That is the definition's name if `by_name`, and else the path to the object.
    """

    def __init__(self, found, verb, definitions=None, *, by_name=False):
        self._found, self._verb, self._by_name = found, verb, by_name
        self._definitions = definitions or {}

    def types(self, schema, path):
        if reference := schema.get("$ref"):
            name = reference.rpartition("/")[2]
            types = self.types(self._definitions[name], name if self._by_name else path)
            return [name] if self._by_name and types == ["object"] else types
        if choices := schema.get("anyOf") or schema.get("oneOf"):
            return [each for choice in choices for each in self.types(choice, path)]
        if "enum" in schema:
            return [repr(each) for each in schema["enum"]]
        if schema.get("type") == "array":
            return [f"list[{self._text(schema.get('items') or {}, f'{path}[]')}]"]
        if "properties" in schema:
            self._object(schema, path)
        elif isinstance(values := schema.get("additionalProperties"), dict):
            return [f"map[{self._text(values, f'{path}.*')}]"]
        kind = "time" if schema.get("format") == "date-time" else schema.get("type", "any")
        return kind if isinstance(kind, list) else [kind]

    def _text(self, schema, path):
        return "|".join(sorted(set(self.types(schema, path))))

    def _object(self, schema, path):
        entries = self._found[f"{path} {self._verb}"] = {}
        for name, each in schema["properties"].items():
            default = each.get("default")
            entries[name] = entry(
                *self.types(each, f"{path}.{name}"),
                optional=name not in schema.get("required", ()),
                default=json.dumps(default) if isinstance(default, str | int | float) else None,
            )
