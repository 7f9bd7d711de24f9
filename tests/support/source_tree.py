"""Reads the checkout's source without running it: its files, imports and includes.

Paths are relative to the checkout.
"""

import ast
import functools
import re
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]


def python_files(folder):
    return sorted(path.relative_to(CHECKOUT) for path in (CHECKOUT / folder).rglob("*.py"))


def native_files():
    paths = (path.relative_to(CHECKOUT) for path in (CHECKOUT / "csrc").rglob("*"))
    return sorted(path for path in paths if path.suffix in (".h", ".cpp", ".comp", ".glsl"))


@functools.cache
def text_of(path):
    return (CHECKOUT / path).read_text(encoding="utf-8")


@functools.cache
def nodes_of(path):
    return list(ast.walk(ast.parse(text_of(path))))


def imported_names(path):
    """Dotted and absolute, wherever they are: within functions and `if TYPE_CHECKING` too."""
    for node in nodes_of(path):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = path.parts[: -node.level] if node.level else ()
            start = [*package, *filter(None, [node.module])]
            yield from (".".join([*start, alias.name]) for alias in node.names)


@functools.cache
def file_of(name):
    """The file of moe_sdk that defines a dotted name."""
    path = Path(*name.split("."))
    for candidate in (path.with_suffix(".py"), path / "__init__.py"):
        if (CHECKOUT / candidate).exists():
            return candidate
    return file_of(name.rpartition(".")[0])


def imported_files(path):
    return {file_of(name) for name in imported_names(path) if name.split(".")[0] == "moe_sdk"}


def included(path, bracket):
    return re.findall(rf'^\s*#\s*include\s*{bracket}([^">]+)', text_of(path), re.MULTILINE)


def included_files(path):
    """But for compiled shaders, which the build writes."""
    for name in included(path, '"'):
        places = [folder / name for folder in (path.parent, Path("csrc"), Path("csrc/include"))]
        if not name.endswith(".inc"):
            found = [place for place in places if (CHECKOUT / place).exists()]
            assert found, f"{path} includes {name}, which is not in csrc"
            yield (CHECKOUT / found[0]).resolve().relative_to(CHECKOUT.resolve())


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def exported(path):
    assignments = (node for node in nodes_of(path) if isinstance(node, ast.Assign))
    found = [each.value for each in assignments if ast.unparse(each.targets[0]) == "__all__"]
    return ast.literal_eval(found[0]) if found else []


def names_of_the_sdk(path):
    """Those that a file imports, and those that it reaches through `moe_sdk.` and `ir.`."""
    yield from (name for name in imported_names(path) if name.split(".")[0] == "moe_sdk")
    for node in nodes_of(path):
        owner = getattr(node.value, "id", None) if isinstance(node, ast.Attribute) else None
        if module := {"moe_sdk": "moe_sdk", "ir": "moe_sdk.ir"}.get(owner):
            yield f"{module}.{node.attr}"


def is_public(name):
    module, _, last = name.rpartition(".")
    is_module = not module or file_of(name) != file_of(module)
    is_listed = is_module or last in exported(file_of(module))
    return is_listed and not any(map(is_private, name.split(".")))
