"""The tree's structure, as docs/architecture.md gives it. These tests read source, and run none."""

import ast
import graphlib
import re
import tomllib
from pathlib import Path

import pytest

from tests.support import source_tree as tree

# The modules and packages of moe_sdk. Each may import only from the rows below its own.
ORDER = [
    "__main__",
    "_cli",
    "integrations",
    "__init__",
    "drafting testing",
    "sync",
    "_api",
    "_generation _saved",
    "_conversation",
    "_loader",
    "_prefix_cache",
    "_scheduler _guidance",
    "_native _text",
    "_planner _sidecar",
    "_compiler",
    "_checkpoints _types",
    "ir",
    "_base",
]

# The same for the folders of csrc.
NATIVE_ORDER = [
    "engine",
    "vulkan",
    "layers/network",
    "layers/heads",
    "layers/residual",
    "layers/embeddings layers/mixers layers/feed_forwards",
    "layers/operations",
    "experts state",
    "weights",
    "kernels support/thread_pool",
    "platform",
    "support",
    "include",
]

# The only part of the tree that may import each of these.
HOMES = {
    "_native": {"cffi", "_moe_sdk_native", "ffi", "lib"},
    "_cli": {"typer", "rich", "prompt_toolkit"},
    "integrations": {
        "starlette",
        "uvicorn",
        "prometheus_client",
        "ray",
        "pydantic_ai",
        "langchain_core",
    },
}

FAMILY = re.compile(
    r"deepseek|gemma(?!-embedding)|glm|gpt.?oss|granite|(?<!o)llama(?!\.cpp)|minimax|mixtral|nemotron|olmoe|qwen",
    re.IGNORECASE,
)
# Strings that hold a family's name, and are not about the family.
OTHER_NAMES = {
    "moe_sdk/_cli/common.py": ["ibm-granite/granite-3.1-1b-a400m-instruct"],  # the default source
    # The values of two keys of GGUF, which the files of any family may have.
    "moe_sdk/_text/gguf_tokenizer.py": [
        *("llama", "llama-bpe", "qwen2", "qwen35", "deepseek-llm", "deepseek-v3"),
        *("llama3", "llama-v3", "llama4", "deepseek-r1-qwen"),
        *("gemma4", "glm4", "glm5", "minimax-m2"),
    ],
}

# Headers that are the same on every system, beside those of C++, whose names have no ".h".
PORTABLE_HEADERS = {
    "include": {"stdint.h"},
    "support": {"sanitizer/asan_interface.h"},
    "kernels": {"immintrin.h", "arm_neon.h", "arm_sve.h"},
    "vulkan": {"vulkan/vulkan_core.h"},
}
# Those of C++ that reach files, signals, the process or the terminal.
SYSTEM_HEADERS = {"csignal", "cstdio", "filesystem", "fstream", "iostream"}
SYSTEM_WORDS = re.compile(
    r"\b(_WIN32|_WIN64|__MINGW\w+|__linux__|__APPLE__|__unix__)\b"
    r"|\b(getenv|system|abort|exit|_Exit|quick_exit|terminate)\("
)


def ranks(order):
    return {unit: rank for rank, row in enumerate(order) for unit in row.split()}


def unit_of(path):
    return path.parts[1].removesuffix(".py")


def native_unit_of(path):
    own_entry = "/".join(path.with_suffix("").parts[1:3])
    return own_entry if own_entry in ranks(NATIVE_ORDER) else path.parts[1]


GRAPHS = {
    "python": (lambda: tree.python_files("moe_sdk"), tree.imported_files, unit_of, ORDER),
    "native": (tree.native_files, tree.included_files, native_unit_of, NATIVE_ORDER),
}


@pytest.mark.parametrize("language", GRAPHS)
def test_the_order_lists_what_the_tree_has(language):
    files, _, unit, order = GRAPHS[language]
    assert {unit(path) for path in files()} == set(ranks(order))


@pytest.mark.parametrize("language", GRAPHS)
def test_parts_use_only_those_below_them(language):
    files, uses, unit, order = GRAPHS[language]
    rank = ranks(order)
    upward = [
        f"{path} uses {used}"
        for path in files()
        for used in uses(path)
        if unit(used) != unit(path) and rank[unit(used)] <= rank[unit(path)]
    ]
    assert upward == []


@pytest.mark.parametrize("language", GRAPHS)
def test_the_files_of_a_part_have_no_cycle(language):
    files, uses, _, _ = GRAPHS[language]
    graph = {path: set(uses(path)) for path in files()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


def test_every_module_and_header_is_used():
    modules = tree.python_files("moe_sdk")
    used = {each for path in modules for each in tree.imported_files(path)}
    used |= {each for path in tree.native_files() for each in tree.included_files(path)}
    private = [path for path in modules if re.search(r"/_[a-z](?!.*__init__)", path.as_posix())]
    # The build names an instruction set's header in a macro.
    headers = [path for path in tree.native_files() if path.suffix in (".h", ".glsl")]
    headers = [path for path in headers if path.parent != Path("csrc/kernels/isa")]
    assert [path for path in private + headers if path not in used] == []


def test_the_package_has_at_most_three_loose_modules():
    assert sum(len(path.parts) == 2 for path in tree.python_files("moe_sdk")) <= 3


def test_libraries_stay_in_their_own_part():
    strays = [
        f"{path} imports {name}"
        for path in tree.python_files("moe_sdk")
        for name in tree.imported_names(path)
        for home, libraries in HOMES.items()
        if home != unit_of(path) and libraries & set(name.split("."))
    ]
    assert strays == []


@pytest.mark.parametrize("folder", ["adapters", "examples"])
def test_adapters_and_examples_use_only_public_names(folder):
    private = []
    for path in tree.python_files(folder):
        private += [
            f"{path}: {name}" for name in tree.names_of_the_sdk(path) if not tree.is_public(name)
        ]
        private += [
            f"{path}: {ast.unparse(node)}"
            for node in tree.nodes_of(path)
            if isinstance(node, ast.Attribute)
            and tree.is_private(node.attr)
            and ast.unparse(node.value) not in ("self", "cls")
        ]
    assert private == []


def test_built_in_adapters_use_only_the_helpers_that_outsiders_have():
    project = tomllib.loads(tree.text_of(Path("pyproject.toml")))["project"]
    entries = [each for group in project["entry-points"].values() for each in group.values()]
    toolkit = tree.exported(Path("adapters/moe_adapters/toolkit/__init__.py"))
    public = {"moe_adapters.markups", *(f"moe_adapters.toolkit.{name}" for name in toolkit)}
    used = {
        name
        for entry in entries
        for name in tree.imported_names(
            Path("adapters", *entry.partition(":")[0].split(".")).with_suffix(".py")
        )
    }
    used -= {entry.replace(":", ".") for entry in entries}  # one adapter may build on another
    assert {name for name in used if name.startswith("moe_adapters")} == public


def test_the_sdk_finds_adapters_only_through_entry_points():
    assert [
        path for path in tree.python_files("moe_sdk") if "moe_adapters" in tree.text_of(path)
    ] == []


def test_no_family_is_named_outside_the_adapters():
    project = tomllib.loads(tree.text_of(Path("pyproject.toml")))["project"]
    assert all(map(FAMILY.search, project["entry-points"]["moe_sdk.adapters"])), "extend FAMILY"
    found = []
    for path in tree.python_files("moe_sdk") + tree.native_files():
        text = tree.text_of(path)
        for name in OTHER_NAMES.get(path.as_posix(), ()):
            assert f'"{name}"' in text, f"{path} no longer needs {name} in OTHER_NAMES"
            text = text.replace(f'"{name}"', "")
        found += [f"{path}: {line.strip()}" for line in text.splitlines() if FAMILY.search(line)]
    assert found == []


def test_only_the_platform_layer_reaches_the_operating_system():
    found = []
    for path in tree.native_files():
        if (folder := path.parts[1]) != "platform":
            found += [
                f"{path} includes <{name}>"
                for name in tree.included(path, "<")
                if name in SYSTEM_HEADERS
                or ("." in name and name not in PORTABLE_HEADERS.get(folder, ()))
            ]
            code = re.sub(r"//.*|/\*(?s:.*?)\*/", "", tree.text_of(path))
            found += [f"{path} has {hit[0]}" for hit in SYSTEM_WORDS.finditer(code)]
    assert found == []


def test_each_module_and_header_opens_with_its_job():
    modules = (
        tree.python_files("moe_sdk") + tree.python_files("adapters") + tree.python_files("examples")
    )
    silent = [path for path in modules if not ast.get_docstring(tree.nodes_of(path)[0])]
    headers = (path for path in tree.native_files() if path.suffix != ".cpp")
    silent += [
        path for path in headers if not re.match(r"(#version.*\s+)?/[/*]", tree.text_of(path))
    ]
    assert silent == []
