"""Lists what users can depend on. With every extra installed, this records it again:

    python -m tests.package.surface

Annotations, and whatever a class inherits from another library, are left out: they change with
the versions of Python and of that library.
"""

import dataclasses
import enum
import importlib
import inspect
import pkgutil
import re
import tomllib
import typing
from functools import partial
from pathlib import Path

import typer

import moe_sdk

RECORD = Path(__file__).with_name("public_names.txt")
HEADER = "# Recorded by `python -m tests.package.surface`. What is here must keep working.\n"
# Those that give a class its syntax. Python and dataclasses add others, by their version.
SPECIAL = re.compile("__(init|call|len|getitem|contains|await|a?(iter|next|enter|exit))__")
# Only the package makes these, so their constructors are its own affair.
HANDED_OUT = {"Experts", "Model", "Session", "Stream", "Tokenizer"}


def shown(value):
    """Without addresses, and without the order of a set."""
    if isinstance(value, enum.Enum):
        return repr(value.value) if isinstance(value.value, str) else value.name
    if isinstance(value, set | frozenset):
        return "{" + ", ".join(sorted(map(shown, value))) + "}"
    if inspect.isroutine(value) or inspect.isclass(value):
        return value.__name__
    return re.sub(r"<(?:[\w.]+\.)?(\w+) object at 0x\w+>", r"<\1>", repr(value))


def parameters_of(function):
    """As in a `def`, with the `/` and `*` that tell their kinds."""
    last = None
    for each in inspect.signature(function).parameters.values():
        if last == each.POSITIONAL_ONLY != each.kind:
            yield "/"
        if each.kind == each.KEYWORD_ONLY and last not in (each.kind, each.VAR_POSITIONAL):
            yield "*"
        name = str(each.replace(annotation=each.empty, default=each.empty))
        yield name if each.default is each.empty else f"{name}={shown(each.default)}"
        last = each.kind
    if last == inspect.Parameter.POSITIONAL_ONLY:
        yield "/"


def describe_function(name, function):
    """A line a parameter if there are many, so that a diff shows which one changed."""
    head = f"{'async ' * inspect.iscoroutinefunction(function)}def {name}("
    parameters = list(parameters_of(function))
    line = f"{head}{', '.join(parameters)})"
    return [line] if len(line) <= 100 else [head, *(f"    {each}" for each in parameters), ")"]


def is_ours(kind):
    return kind.__module__.startswith("moe_sdk")


def own_annotations(kind):
    names = [
        name
        for base in kind.__mro__[::-1]
        if is_ours(base)
        for name in inspect.get_annotations(base)
    ]
    if hasattr(kind, "__total__"):  # a TypedDict copies its bases' keys
        inherited = {
            key for base in kind.__orig_bases__ for key in getattr(base, "__annotations__", ())
        }
        names = [name for name in names if name not in inherited]
    return [name for name in dict.fromkeys(names) if not name.startswith("_")]


def describe_fields(name, kind):
    if dataclasses.is_dataclass(kind) and "__dataclass_fields__" in vars(kind):
        for field in dataclasses.fields(kind):
            default = ""
            if field.default is not dataclasses.MISSING:
                default = f" = {shown(field.default)}"
            elif field.default_factory is not dataclasses.MISSING:
                default = f" = {shown(field.default_factory())}"
            if not field.name.startswith("_"):
                yield f"field {name}.{field.name}{default}{' (keyword)' * field.kw_only}"
        return
    for field in own_annotations(kind):
        model = getattr(kind, "model_fields", {}).get(field)
        if model is None or model.is_required():
            yield f"field {name}.{field}"
        else:
            yield f"field {name}.{field} = {shown(model.get_default(call_default_factory=True))}"


def is_written_here(function):
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code is not None and Path(code.co_filename).is_relative_to(moe_sdk.__path__[0])


def describe_class(name, kind):
    bases = [base.__name__ for base in kind.__bases__ if base.__name__ not in ("object", "Sealed")]
    yield f"class {name}({', '.join(base for base in bases if not base.startswith('_'))})"
    yield from describe_fields(name, kind)
    members = {}
    for base in filter(is_ours, reversed(kind.__mro__)):
        members |= vars(base)
    if name in HANDED_OUT:
        members.pop("__init__", None)
    for member, value in sorted(members.items()):
        if member.startswith("_") and not SPECIAL.fullmatch(member):
            continue
        if isinstance(value, property):
            yield f"property {name}.{member}{' (settable)' * bool(value.fset)}"
        elif is_written_here(function := getattr(value, "__func__", getattr(value, "func", value))):
            yield from describe_function(f"{name}.{member}", function)


def describe_module(name):
    module = importlib.import_module(name)
    for member in sorted(getattr(module, "__all__", ())):
        value = getattr(module, member)
        if inspect.isclass(value):
            yield from describe_class(member, value)
        elif inspect.isfunction(value):
            yield from describe_function(member, value)
        else:
            yield f"name {member}"


def values_of(hint):
    """What a flag of this type takes."""
    if hint in (bool, type(None)):
        return []
    if typing.get_origin(hint) is typing.Literal:
        return ["|".join(typing.get_args(hint))]
    if typing.get_origin(hint) is list:
        return [*values_of(*typing.get_args(hint)), "..."]
    if typing.get_origin(hint):
        return [word for each in typing.get_args(hint) for word in values_of(each)]
    if issubclass(hint, enum.Enum):
        return ["|".join(member.value for member in hint)]
    return [hint.__name__.upper()]


def describe_commands():
    """Only the flags' spelling comes from typer, whose other attributes come and go."""
    from moe_sdk._cli import app

    commands = typer.main.get_command(app).commands
    functions = {
        each.name or each.callback.__name__: each.callback for each in app.registered_commands
    }
    for name, function in sorted(functions.items()):
        hints, parameters = typing.get_type_hints(function), inspect.signature(function).parameters
        for each in commands[name].params:
            flags = [flag for flag in (*each.opts, *each.secondary_opts) if flag.startswith("-")]
            words = [*(flags or [f"<{each.name}>"]), *values_of(hints[each.name])]
            default = parameters[each.name].default
            words.append(
                "(required)" if default is inspect.Parameter.empty else f"= {shown(default)}"
            )
            yield f"moe-sdk {name} {' '.join(words)}"


def describe_entry_points():
    project = tomllib.loads((RECORD.parents[2] / "pyproject.toml").read_text("utf-8"))["project"]
    yield from (f"extra {name}" for name in sorted(project["optional-dependencies"]))
    for group, entries in project["entry-points"].items():
        yield from (f"{group}: {name} = {target}" for name, target in sorted(entries.items()))


def describe_routes():
    from moe_sdk.integrations.server import create_app

    for route in create_app(lambda: None).routes:
        yield f"{','.join(sorted(route.methods - {'HEAD'}))} {route.path}"


def public_modules(name):
    """Found without importing them, since some need an extra."""
    yield name
    folder = Path(moe_sdk.__path__[0], *name.split(".")[1:])
    for module in pkgutil.iter_modules([str(folder)]):
        if not module.name.startswith("_"):
            yield from public_modules(f"{name}.{module.name}")


def describe_markups():
    """By name alone, since a family's markup may be corrected."""
    return importlib.import_module("moe_adapters.markups").__all__


def describe_qwen4():
    """The one built-in adapter that takes an option."""
    return describe_function("Qwen4Exp", importlib.import_module("moe_adapters.qwen4").Qwen4Exp)


SECTIONS = {
    **{name: partial(describe_module, name) for name in public_modules("moe_sdk")},
    "moe_adapters.toolkit": partial(describe_module, "moe_adapters.toolkit"),
    "moe_adapters.markups": describe_markups,
    "moe_adapters.qwen4": describe_qwen4,
    "commands": describe_commands,
    "entry points": describe_entry_points,
    "routes": describe_routes,
}


def needs_extras(section):
    return section == "routes" or section.startswith("moe_sdk.integrations.")


def recorded():
    parts = re.split(r"^\[(.+)\]$", RECORD.read_text("utf-8"), flags=re.MULTILINE)
    pairs = zip(parts[1::2], parts[2::2], strict=True)
    return {name: text.strip("\n").splitlines() for name, text in pairs}


if __name__ == "__main__":
    texts = ["\n".join([f"\n[{name}]", *lines()]) + "\n" for name, lines in SECTIONS.items()]
    RECORD.write_text(HEADER + "".join(texts), "utf-8")
