"""Symbols and expression graphs, with their evaluation and reverse-mode gradients."""

from fieldlens.expressions.algebra import dot, power, scale_template
from fieldlens.expressions.examples import evaluate_example
from fieldlens.expressions.graph import (
    Call,
    Expression,
    Operand,
    Pullback,
    Rule,
    Symbol,
    Value,
    apply_rule,
    collect_symbols,
    get_space,
)
from fieldlens.expressions.latex import Latex, format_latex, format_latex_name
from fieldlens.expressions.program import Program, evaluate, gradient
from fieldlens.expressions.rewriting import rewrite_graph, substitute, walk_graph

__all__ = [
    "Call",
    "Expression",
    "Latex",
    "Operand",
    "Program",
    "Pullback",
    "Rule",
    "Symbol",
    "Value",
    "apply_rule",
    "collect_symbols",
    "dot",
    "evaluate",
    "evaluate_example",
    "format_latex",
    "format_latex_name",
    "get_space",
    "gradient",
    "power",
    "rewrite_graph",
    "scale_template",
    "substitute",
    "walk_graph",
]
