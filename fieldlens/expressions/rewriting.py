"""Traversal of expression graphs, and their rewriting with constant folding."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping

import numpy as np

from fieldlens.expressions.graph import Call, Expression, Operand, collect_symbols, make_identity_key


def walk_graph(*outputs: Operand) -> Iterator[Expression]:
    """Yield each node of the expressions once, in post-order: after its arguments."""
    visited_ids: set[int] = set()
    stack = [(output, False) for output in reversed(outputs)]
    while stack:
        node, are_arguments_visited = stack.pop()
        if are_arguments_visited:
            yield node
        elif isinstance(node, Expression) and id(node) not in visited_ids:
            visited_ids.add(id(node))
            stack.append((node, True))
            if isinstance(node, Call):
                stack.extend((argument, False) for argument in reversed(node.arguments))


def make_node_key(node: Call, indices_by_id: Mapping[int, int]) -> Hashable:
    """Return a key that is equal for nodes that apply equal rules to equal arguments.

    ``indices_by_id`` maps the ``id`` of each earlier node to an index that equal nodes have in common.
    """
    argument_keys = (
        (indices_by_id[id(argument)],) if isinstance(argument, Expression) else make_identity_key(argument)
        for argument in node.arguments
    )
    return node.rule.key, *argument_keys


def rewrite_graph(outputs: Collection[Operand], transform: Callable[[Expression], Operand]) -> list[Operand]:
    """Rebuild expressions from the leaves up, replacing each node by ``transform(node)``.

    A node that is left without symbols is evaluated, and equal nodes are merged.
    """
    indices_by_key: dict[Hashable, int] = {}
    indices_by_id: dict[int, int] = {}
    rewritten_nodes: list[Operand] = []

    def get_rewritten(operand: Operand) -> Operand:
        return rewritten_nodes[indices_by_id[id(operand)]] if isinstance(operand, Expression) else operand

    for node in walk_graph(*outputs):
        key = make_node_key(node, indices_by_id) if isinstance(node, Call) else id(node)
        if key not in indices_by_key:
            rebuilt: Operand = node
            if isinstance(node, Call):
                arguments = [get_rewritten(argument) for argument in node.arguments]
                if any(new is not old for new, old in zip(arguments, node.arguments, strict=True)):
                    rebuilt = node.rule.rebuild(*arguments)
            indices_by_key[key] = len(rewritten_nodes)
            rewritten_nodes.append(transform(rebuilt) if isinstance(rebuilt, Expression) else rebuilt)
        indices_by_id[id(node)] = indices_by_key[key]
    return [get_rewritten(output) for output in outputs]


def substitute(outputs: Collection[Operand], values: Mapping[str, Operand]) -> list[Operand]:
    """Replace symbols simultaneously by values or expressions, and evaluate nodes that become constant."""
    symbols = collect_symbols(outputs)
    replacements = {id(symbols[name]): value for name, value in values.items() if name in symbols}
    with np.errstate(all="ignore"):
        return rewrite_graph(outputs, lambda node: replacements.get(id(node), node))
