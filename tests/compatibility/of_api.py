"""The Python API: every name in `blockhaul.__all__`."""

import dataclasses
import inspect
import re
import sys
import types
import typing

import blockhaul
from tests.compatibility.record import entry

PUBLIC = {name: getattr(blockhaul, name) for name in blockhaul.__all__}

# The promised members of these classes, where `()` is the constructor and `*` all that is public.
# The engine uses the others. Any other class is an error, or a result whose fields are promised.
MEMBERS = {
    "Budget": "() cpus memory shared_by limits processes",
    "Cancellation": "() cancel is_cancelled",
    "Capture": "()",
    "CapturedVolume": "()",
    "CommandSource": "()",
    "DirectorySource": "()",
    "Disk": "identity read_only",
    "Extent": "() offset length end",
    "Keep": "() last within hourly daily weekly monthly yearly",
    "KeyFile": "() generate",
    "Limits": "() upload download read iops cpus narrowed",
    "Listening": "()",
    "LiveRestore": "target is_done ended_earlier error wait",
    "Meter": "",
    "Metrics": "() serve textfile collect",
    "Namespace": "()",
    "NbdServer": "() address uri close",
    "NotThawedError": "thaw ready_by",
    "NvmeTarget": "() address close",
    "Observer": "() *",
    "OldRepository": "() *",
    "Password": "()",
    "Rdma": "()",
    "Repository": "* __enter__ __exit__",
    "RetryPolicy": "()",
    "S3Access": "()",
    "Source": "identity claim capture untrack",
    "StreamSource": "()",
    "Subsystem": "()",
    "Thawing": "()",
    "Trace": "() __enter__ __exit__",
    "Volume": "size read_into extents data_size",
    "VolumeDisk": "()",
    "WritableVolume": "write zero flush compare_and_write",
}
INTERNAL_PARAMETERS = {
    "Budget": "index_memory",
    "Capture": "trees",
    "Rdma": "least",
    "VolumeDisk": "grain names_holes",
}
_SUBCLASSED = ("Observer", "Source", "Volume", "WritableVolume")


def surface():
    found = {"blockhaul gives": {name: entry() for name in [*PUBLIC, "__version__"]}}
    for name, thing in PUBLIC.items():
        if inspect.isclass(thing):
            found |= _of_class(name, thing)
        elif inspect.isfunction(thing):
            found[f"{name} takes"] = parameters(thing)
            found["blockhaul gives"][name] = entry(*_returned(thing))
        else:
            found["blockhaul gives"][name] = entry(*_types(thing))
    return found


def _of_class(name, kind):
    members, found = _members(name, kind), {}
    if "()" in members:
        internal = INTERNAL_PARAMETERS.get(name, "").split()
        found[f"{name} takes"] = parameters(kind, internal)
    bases = [base.__name__ for base in kind.__mro__[1:] if base in PUBLIC.values()]
    gives, duties = {f"is {base}": entry() for base in bases}, {}
    for member in (each for each in members if each != "()"):
        static, value = inspect.getattr_static(kind, member, None), getattr(kind, member, None)
        if member.startswith("__"):
            assert callable(value), f"{name}.{member}"
            gives[member] = entry()
        elif isinstance(static, types.FunctionType | classmethod):
            taken = found[f"{name}.{member} takes"] = parameters(value)
            gives[f"{member}()"] = entry(*_returned(value))
            duties[f"{member}({len(taken)})"] = entry(optional=True)
        elif isinstance(static, property):
            gives[member] = entry(*_returned(static.fget))
        else:
            gives[member] = _attribute(kind, member)
    if name in _SUBCLASSED:  # an override must take as many arguments as it is called with
        required = {each: entry() for each in sorted(getattr(kind, "__abstractmethods__", ()))}
        found[f"{name}'s subclass takes"] = duties | required
    return ({f"{name} gives": gives} if gives else {}) | found


def _members(name, kind):
    if name in MEMBERS:
        public = [each for each in dir(kind) if not each.startswith("_")]
        return MEMBERS[name].replace("*", " ".join(public)).split()
    if issubclass(kind, blockhaul.BlockhaulError):
        return []
    assert dataclasses.is_dataclass(kind), f"say in MEMBERS what is promised of {name}"
    assert kind.__dataclass_params__.frozen, f"{name} is a result, so freeze it"
    fields = [field.name for field in dataclasses.fields(kind)]
    return fields + [name for name, each in vars(kind).items() if isinstance(each, property)]


def _attribute(kind, name):
    for base in kind.__mro__:
        if name in (annotations := inspect.get_annotations(base)):
            return entry(*_types(annotations[name], base))
    ours = (base for base in kind.__mro__ if base.__module__.startswith("blockhaul"))
    source = "".join(map(inspect.getsource, ours))
    assert re.search(rf"self\.{name}\b[^=\n]*= ", source), f"{kind.__name__} has no {name}"
    return entry()


def parameters(function, internal=(), *, typed=True):
    found = {}
    every = inspect.signature(function).parameters.values()
    for number, each in enumerate((it for it in every if it.name not in ("self", *internal)), 1):
        name = each.name if each.kind == each.KEYWORD_ONLY else f"#{number} {each.name}"
        is_plain = isinstance(each.default, str | int | float | tuple)
        found[name] = entry(
            *(_types(each.annotation, function) if typed else ()),
            optional=each.default is not each.empty,
            default=repr(each.default) if is_plain and each.default != () else None,
        )
    return found


def _returned(function):
    returned = _types(inspect.signature(function).return_annotation, function)
    if hasattr(function, "__wrapped__"):  # by `contextmanager`
        return [each.replace("Iterator", "AbstractContextManager", 1) for each in returned]
    return returned


def _types(annotation, owner=None):
    """The alternatives of an annotation. A class that is ours must be public."""

    def text(part):
        if isinstance(part, list):
            return f"[{', '.join(map(text, part))}]"
        return "|".join(sorted(_types(part, owner)))

    annotation = getattr(annotation, "__forward_arg__", annotation)
    if isinstance(annotation, str):
        from prometheus_client import Metric

        names = vars(sys.modules[owner.__module__]) | PUBLIC | {"Metric": Metric}
        return _types(eval(annotation, names), owner)
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return [each for part in parts for each in _types(part, owner)]
    if origin is typing.Literal:
        return [repr(part) for part in parts]
    if origin:
        return [f"{origin.__name__}[{', '.join(map(text, parts))}]"]
    if annotation in (None, type(None), ...):
        return ["..." if annotation is ... else "None"]
    if annotation.__module__.startswith("blockhaul"):
        assert annotation in PUBLIC.values(), f"{owner} has {annotation}, which is not public"
    return [annotation.__name__]
