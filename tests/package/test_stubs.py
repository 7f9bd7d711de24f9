"""The stub of the native module says what the built module has, no more and no less."""

import ast
import re
from pathlib import Path

import pytest

from moe_sdk._native.binding import ffi, lib

CHECKOUT = Path(__file__).parents[2]
STUB = ast.parse((CHECKOUT / "typings/_moe_sdk_native.pyi").read_text())
CLASSES = {node.name: node.body for node in STUB.body if isinstance(node, ast.ClassDef)}


def class_name(struct):
    return "_" + struct.removeprefix("moe_").title().replace("_", "")


def annotation_of(ctype):
    match ctype.kind:
        case "void":
            return "None"
        case "primitive" | "enum":
            return "float" if ctype.cname in ("float", "double") else "int"
        case "struct":
            return class_name(ctype.cname)
        case "array" if ctype.item.kind == "struct":
            return f"Sequence[{annotation_of(ctype.item)}]"
    return "_Pointer"


def argument_of(ctype):
    return "bytes" if ctype.cname == "char *" else annotation_of(ctype)


def stubbed_attributes(name):
    nodes = [node for node in CLASSES[name] if isinstance(node, ast.AnnAssign)]
    return {node.target.id: ast.unparse(node.annotation) for node in nodes}


def stubbed_methods(name):
    return [node for node in CLASSES[name] if isinstance(node, ast.FunctionDef)]


def built(*, functions):
    values = {name: getattr(lib, name) for name in dir(lib)}
    return {name: value for name, value in values.items() if name.islower() == functions}


def filled_structs():
    """Those that the package allocates empty, for the core to fill in, and those inside them."""
    source = "".join(path.read_text("utf-8") for path in CHECKOUT.glob("moe_sdk/_native/*.py"))
    structs = [ffi.typeof(name) for name in re.findall(r'ffi\.new\("(moe_\w+) \*"\)', source)]
    for struct in structs:
        for _, field in struct.fields:
            inner = field.type.item if field.type.kind == "array" else field.type
            if inner.kind == "struct":
                structs.append(inner)
    return {class_name(struct.cname): struct for struct in structs}


def test_the_stub_has_each_constant():
    assert stubbed_attributes("_Lib") == {
        name: "int" if isinstance(value, int) else "_Pointer"
        for name, value in built(functions=False).items()
    }


def test_the_stub_has_each_function_with_its_arguments_and_result():
    stubbed = {
        node.name: (
            [ast.unparse(each.annotation) for each in (node.args.posonlyargs + node.args.args)[1:]],
            ast.unparse(node.returns),
        )
        for node in stubbed_methods("_Lib")
    }
    types = {name: ffi.typeof(function) for name, function in built(functions=True).items()}
    assert stubbed == {
        name: (list(map(argument_of, ctype.args)), annotation_of(ctype.result))
        for name, ctype in types.items()
    }


def test_the_stub_has_each_field_of_the_structures_that_the_core_fills_in():
    stubbed = {name: stubbed_attributes(name) for name in CLASSES.keys() - {"_Ffi", "_Lib"}}
    assert stubbed == {
        name: {field: annotation_of(each.type) for field, each in struct.fields}
        for name, struct in filled_structs().items()
    }


@pytest.mark.parametrize("method", stubbed_methods("_Ffi"), ids=lambda node: node.name)
def test_the_stubs_methods_of_ffi_exist_and_give_the_structure_that_is_named(method):
    assert callable(getattr(ffi, method.name))
    if named := re.search(r"Literal\['(\w+) \*'\]", ast.unparse(method)):
        assert ast.unparse(method.returns) == annotation_of(ffi.typeof(named[1]))
