"""Makes the parts of a template that Jinja compiles to plain Python report to the meter."""

from collections.abc import Iterator

from jinja2 import nodes
from jinja2.visitor import NodeTransformer

# Filters that no template can spell.
STEP, READ, MADE, WRITE, CONCAT = "#step", "#read", "#made", "#write", "#concat"

_REPEATED = (nodes.For, nodes.Macro, nodes.CallBlock, nodes.Block)
_SHORT_CHARACTERS = 256


def _through(name: str, value: nodes.Node) -> nodes.Filter:
    return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno)


def _own_nodes(node: nodes.Node) -> Iterator[nodes.Node]:
    """All but the bodies that count their own steps."""
    for child in node.iter_child_nodes(exclude=("body",) if isinstance(node, _REPEATED) else ()):
        yield child
        yield from _own_nodes(child)


def _step(node: nodes.Node, *parts: nodes.Node) -> nodes.Filter:
    """A step for each node, whether or not its branch is taken."""
    count = sum(1 for part in (node, *parts) for _ in (part, *_own_nodes(part)))
    return _through(STEP, nodes.Const(count, lineno=node.lineno))


def _is_short(value: nodes.Node) -> bool:
    return isinstance(value, nodes.Const) and len(str(value.value)) <= _SHORT_CHARACTERS


def _read(value: nodes.Expr) -> nodes.Expr:
    return value if _is_short(value) else _through(READ, value)


class Metering(NodeTransformer):
    def generic_visit(self, node: nodes.Node, *args: object, **kwargs: object) -> nodes.Node:
        if not isinstance(node, _REPEATED):
            return self._metered(super().generic_visit(node))
        step = _step(node, *node.body)
        super().generic_visit(node)
        node.body.insert(0, nodes.ExprStmt(step, lineno=node.lineno))
        if isinstance(node, nodes.For) and node.test is not None:
            node.test = nodes.And(_step(node), node.test, lineno=node.lineno)
        if isinstance(node, nodes.CallBlock):
            write = nodes.Filter(None, WRITE, [], [], None, None, lineno=node.lineno)
            return nodes.FilterBlock([node], write, lineno=node.lineno)
        return node

    def _metered(self, node: nodes.Node) -> nodes.Node:
        match node:
            case nodes.Output():
                node.nodes = [_through(WRITE, part) for part in node.nodes]
            case nodes.FilterBlock():
                node.filter = _through(WRITE, node.filter)
            case nodes.Concat():
                return _through(CONCAT, nodes.Tuple(node.nodes, "load", lineno=node.lineno))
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
                return _through(MADE, node)
            case nodes.Tuple(ctx="load"):
                return _through(MADE, node)
            case nodes.Getitem():
                node.arg = _read(node.arg)
        return node
