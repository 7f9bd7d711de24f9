"""Jinja as transformers sets it up, with every call, filter, test and operator metered.

Jinja compiles loops, comparisons and literals to plain Python, which no sandbox sees. So the syntax
tree is first rewritten to pass those through filters that report to the meter.
"""

import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import jinja2
import jinja2.ext
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext, markup_join, str_join
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from moe_sdk._base import limits
from moe_sdk._base.errors import ModelFileError
from moe_sdk._text.sandbox.meter import CHECKS, Meter, check_format

# Filters that no template can spell.
_STEP, _READ, _MADE, _WRITE, _CONCAT = "#step", "#read", "#made", "#write", "#concat"

_REPEATED = (nodes.For, nodes.Macro, nodes.CallBlock, nodes.Block)
_SHORT_CHARACTERS = 256


def _through(name: str, value: nodes.Node) -> nodes.Filter:
    return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno)


def _own_nodes(node: nodes.Node) -> Iterator[nodes.Node]:
    """The nodes below `node`, except the bodies of loops and macros, which count themselves."""
    for child in node.iter_child_nodes(exclude=("body",) if isinstance(node, _REPEATED) else ()):
        yield child
        yield from _own_nodes(child)


def _step_filter(node: nodes.Node, *parts: nodes.Node) -> nodes.Filter:
    """A step for each node, whether or not its branch is taken."""
    count = sum(1 for part in (node, *parts) for _ in (part, *_own_nodes(part)))
    return _through(_STEP, nodes.Const(count, lineno=node.lineno))


def _is_short(value: nodes.Node) -> bool:
    return isinstance(value, nodes.Const) and len(str(value.value)) <= _SHORT_CHARACTERS


def _read(value: nodes.Expr) -> nodes.Expr:
    return value if _is_short(value) else _through(_READ, value)


class _Metering(NodeTransformer):
    def generic_visit(self, node: nodes.Node, *args: object, **kwargs: object) -> nodes.Node:
        if not isinstance(node, _REPEATED):
            return self._metered(super().generic_visit(node))
        step = _step_filter(node, *node.body)
        super().generic_visit(node)
        node.body.insert(0, nodes.ExprStmt(step, lineno=node.lineno))
        if isinstance(node, nodes.For) and node.test is not None:
            node.test = nodes.And(_step_filter(node), node.test, lineno=node.lineno)
        if isinstance(node, nodes.CallBlock):
            write = nodes.Filter(None, _WRITE, [], [], None, None, lineno=node.lineno)
            return nodes.FilterBlock([node], write, lineno=node.lineno)
        return node

    def _metered(self, node: nodes.Node) -> nodes.Node:
        match node:
            case nodes.Output():
                node.nodes = [_through(_WRITE, part) for part in node.nodes]
            case nodes.FilterBlock():
                node.filter = _through(_WRITE, node.filter)
            case nodes.Concat():
                return _through(_CONCAT, nodes.Tuple(node.nodes, "load", lineno=node.lineno))
            case nodes.Compare():
                sides = (node.expr, *(operand.expr for operand in node.ops))
                is_plain = len(node.ops) == 1 and node.ops[0].op in ("eq", "ne")
                if not (is_plain and any(map(_is_short, sides))):
                    node.expr = _read(node.expr)
                    for operand in node.ops:
                        operand.expr = _read(operand.expr)
            case nodes.Pair():
                node.key = _read(node.key)
            case nodes.Getitem(arg=nodes.Slice()) | nodes.List() | nodes.Dict():
                return _through(_MADE, node)
            case nodes.Tuple(ctx="load"):
                return _through(_MADE, node)
            case nodes.Getitem():
                node.arg = _read(node.arg)
        return node


class _Queues(NodeTransformer):
    """Lets a namespace's list serve as a queue, as Kimi's templates need.

    `{% set x = ns.list.append(y) %}` and `{% set x = ns.list.pop(0) %}` give the namespace a new
    list. No value may change in place, since the meter remembers sizes.
    """

    def __init__(self, tree: nodes.Template) -> None:
        self._namespaces = set()
        for each in tree.find_all(nodes.Assign):
            match each.target, each.node:
                case nodes.Name(name=name), nodes.Call(node=nodes.Name(name="namespace")):
                    self._namespaces.add(name)

    def visit_Assign(self, node: nodes.Assign) -> list[nodes.Node]:  # noqa: N802 - Jinja's name
        match node.node:
            case nodes.Call(
                node=nodes.Getattr(node=nodes.Getattr(node=nodes.Name(name=name)) as queue) as verb,
                args=[argument],
            ) if name in self._namespaces:
                result: nodes.Expr
                rest: nodes.Expr
                if verb.attr == "append":
                    result, rest = nodes.Const(None), nodes.Add(queue, nodes.List([argument]))
                elif verb.attr == "pop" and argument == nodes.Const(0):
                    result = nodes.Getitem(queue, argument, "load")
                    rest = nodes.Getitem(queue, nodes.Slice(nodes.Const(1), None, None), "load")
                else:
                    return [node]
                steps = (node.target, result), (nodes.NSRef(name, queue.attr), rest)
                return [nodes.Assign(*step).set_lineno(node.lineno) for step in steps]
        return [node]


_meter: ContextVar[Meter] = ContextVar("meter")

# These filters and tests take constant time and allocate nothing, so they are not metered.
_FREE_FILTERS = frozenset({"length", "count", "default", "d", "first", "last"})
_FREE_TESTS = frozenset(
    {"defined", "undefined", "none", "boolean", "true", "false", "string", "number", "integer"}
    | {"float", "mapping", "sequence", "iterable", "callable", "sameas"}
)
_METHODS_THAT_ONLY_LOOK = frozenset({"get", "startswith", "endswith"})
# No chat needs these methods, and their cost has no simple bound.
_REFUSED_METHODS = frozenset({"encode", "to_bytes", "from_bytes", "translate", "unescape"})
_STEPS_A_CALL = 16
_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_ATTRIBUTES = frozenset({"index", "index0", "first", "last"})


class _GenerationBlocks(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and means nothing here."""

    tags = {"generation"}  # noqa: RUF012 - Jinja's own declaration

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Namespace(Namespace):
    def __repr__(self) -> str:
        """Hides the content, which can grow after the meter has measured it."""
        return "<Namespace>"


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, and models were trained on neither."""
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    if indent is None and separators is None:
        return encoder.encode(value)
    meter = _meter.get()
    meter.expect(indent if isinstance(indent, int) else 0)
    return _joined(meter, encoder.iterencode(value))


def _joined(meter: Meter, pieces: Iterator[str]) -> str:
    kept, size = [], 0
    for piece in pieces:
        size += len(piece)
        meter.expect(size)
        kept.append(piece)
    meter.step(len(kept))
    return "".join(kept)


def _listed(value: Any) -> Any:
    """Turns a generator into a list, since a generator has no size until it has run."""
    if isinstance(value, LoopContext):
        raise SecurityError("`loop` is not a list of values")
    if not isinstance(value, Iterator):
        return value
    meter, items, size = _meter.get(), [], 0
    for item in value:
        size += meter.total([item])
        meter.expect(size)
        items.append(item)
    return items


def _in_order(arguments: Sequence[Any], keywords: dict[str, Any]) -> list[Any]:
    """All arguments as one list. Only `replace` is checked by position: old, then new."""
    names = sorted(keywords, key=lambda name: (name != "old", name != "new"))
    return [*arguments, *(keywords[name] for name in names)]


def _run(name: str, subject: Any, arguments: Sequence[Any], operation: Callable[[], Any]) -> Any:
    meter = _meter.get()
    size = meter.total(arguments)
    if name not in _METHODS_THAT_ONLY_LOOK:
        size += meter.size(subject)
    meter.scan(size)
    meter.step(_STEPS_A_CALL)
    if check := CHECKS.get(name):
        check(meter, subject, arguments)
    meter.enter()
    try:
        return meter.made(operation(), size)
    finally:
        meter.leave()


# Every filter here asks for the context, which also stops Jinja from running it as it compiles.
def _metered(name: str, call: Callable[..., Any]) -> Callable[..., Any]:
    @jinja2.pass_context
    def metered(context: Context, value: Any, /, *arguments: Any, **keywords: Any) -> Any:
        value = _listed(value)
        operation = functools.partial(call, name, value, arguments, keywords, context)
        return _run(name, value, _in_order(arguments, keywords), operation)

    return metered


def _concat(context: Context, parts: tuple[Any, ...]) -> str:
    meter = _meter.get()
    meter.total(parts)
    return meter.made((markup_join if context.eval_ctx.autoescape else str_join)(parts))


def _step(_: Context, count: int) -> bool:
    _meter.get().step(count)
    return True


_HOOKS: dict[str, Callable[..., Any]] = {
    _STEP: _step,
    _READ: lambda _, value: _meter.get().read(value),
    _MADE: lambda _, value: _meter.get().made(value),
    _WRITE: lambda _, value: _meter.get().write(value),
    _CONCAT: _concat,
}


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "-", "*", "**", "%"})

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[jinja2.ext.loopcontrols, _GenerationBlocks],
            optimized=False,
        )
        plain = ImmutableSandboxedEnvironment()
        plain.filters["tojson"] = _to_json
        for name in self.filters.keys() - _FREE_FILTERS:
            self.filters[name] = _metered(name, plain.call_filter)
        for name in self.tests.keys() - _FREE_TESTS:
            self.tests[name] = _metered(name, plain.call_test)
        self.filters |= {name: jinja2.pass_context(hook) for name, hook in _HOOKS.items()}
        self.globals["namespace"] = _Namespace
        del self.globals["lipsum"]

    def call_filter(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        """`map` looks filters up by name through this method, and must not reach the hooks."""
        if name in _HOOKS:
            raise SecurityError(f"there is no filter named {name!r}")
        return super().call_filter(name, *arguments, **keywords)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Jinja's checks are most of a rendering's time, and these three cases need none."""
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if kind is LoopContext and attribute in _LOOP_ATTRIBUTES:
            return getattr(obj, attribute)
        if kind is _Namespace and attribute[:1] != "_" and hasattr(obj, attribute):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        meter = _meter.get()
        if operator == "+" and type(left) is str and type(right) is str:
            return meter.made_text(left + right)
        if check := CHECKS.get(operator):
            check(meter, left, [right])
        elif operator == "-":  # a dict's keys minus any iterable scans both
            left, right = meter.read(left), meter.read(right)
        return meter.made(self.binop_table[operator](left, right))

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        # Jinja adds a loop's variables, for functions that take the context. None here does.
        keywords.pop("_loop_vars", None)
        keywords.pop("_block_vars", None)
        name, subject = "", None
        if not isinstance(function, jinja2.Undefined | Namespace):
            method = getattr(function, "__wrapped__", function)
            name, subject = getattr(method, "__name__", ""), getattr(method, "__self__", None)
        if name in _REFUSED_METHODS:
            raise SecurityError(f"the method {name!r} is not allowed")
        if name in ("format", "format_map") and isinstance(subject, str):
            named = arguments[0] if name == "format_map" and arguments else keywords
            check_format(self, _meter.get(), subject, arguments, named)
            name = ""
        elif name in ("join", "fromkeys"):
            arguments = tuple(map(_listed, arguments))
        operation = functools.partial(super().call, context, function, *arguments, **keywords)
        if name == "join" and arguments:  # the filter swaps the separator and the items
            return _run(name, arguments[0], [subject], operation)
        return _run(name, subject, _in_order(arguments, keywords), operation)


def _parsed(environment: _Environment, file: Path, source: str) -> nodes.Template:
    limits.TEMPLATE_LENGTH.check(file, len(source))
    tree = environment.parse(source)
    limits.TEMPLATE_NODES.check(file, sum(1 for _ in tree.find_all(nodes.Node)))
    for constant in tree.find_all(nodes.Const):
        if isinstance(constant.value, int):
            limits.TEMPLATE_INTEGER.check(file, constant.value.bit_length())
    _Queues(tree).visit(tree)
    return tree


class Template:
    """A compiled template. Compiling or rendering past a limit raises ModelFileError."""

    def __init__(self, file: Path, source: str) -> None:
        self._file = file
        environment = _Environment()
        try:
            source.encode()
            tree = _Metering().visit(_parsed(environment, file, source))
            self._compiled = environment.from_string(tree.set_environment(environment))
        except UnicodeEncodeError:
            raise ModelFileError(f"{file}: is not UTF-8 text; save it as UTF-8") from None
        # Python's own parser gives MemoryError for code that is nested too deeply.
        except (
            jinja2.TemplateError,
            SyntaxError,
            ValueError,
            RecursionError,
            MemoryError,
        ) as error:
            raise ModelFileError(f"{file}: the chat template is broken: {error}") from error

    def render(self, variables: Mapping[str, Any]) -> str:
        """The template's own errors pass through unchanged."""
        meter = Meter(self._file, variables)
        token = _meter.set(meter)
        try:
            return _joined(meter, self._compiled.generate(variables))
        except SecurityError as error:
            raise ModelFileError(f"{self._file}: the chat template is unsafe: {error}") from error
        finally:
            _meter.reset(token)
