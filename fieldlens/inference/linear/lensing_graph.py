"""Finds and rewrites the lensing operators in a posterior by its expression graph, not by names."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fieldlens.expressions import Call, Expression, collect_symbols, rewrite_graph, walk_graph
from fieldlens.lensing import LensingOperator
from fieldlens.model import Posterior
from fieldlens.operators import Diagonal, Operator
from fieldlens.operators.application import Apply

_PRECONDITIONER_TOLERANCE = 0.1


class Lensing(NamedTuple):
    """The names of the latent CMB field and of the latent potential, and the operator that relates them."""

    cmb: str
    potential: str
    operator: LensingOperator


def _split_application(node: object) -> tuple[Operator | None, Any]:
    """Return the operator and the operand of a node ``operator @ operand``, or else ``(None, None)``."""
    if isinstance(node, Call) and isinstance(node.rule, Apply):
        return node.rule.operator, node.arguments[0]
    return None, None


def find_lensing(posterior: Posterior) -> Lensing | None:
    """Return the lensing in ``posterior``, if exactly one latent field is lensed by exactly one other."""
    latents = posterior.latents
    matches: dict[tuple[str, str], Lensing] = {}
    for node in walk_graph(*(term.mean for term in posterior.terms.values())):
        operator, operand = _split_application(node)
        if not isinstance(operator, LensingOperator) or operator.inverted:
            continue
        potential_names = [name for name, latent in latents.items() if operator.phi is latent]
        for potential in potential_names:
            for cmb in collect_symbols([operand]):
                if cmb in latents and cmb != potential:
                    matches.setdefault((cmb, potential), Lensing(cmb, potential, operator))
    return next(iter(matches.values())) if len(matches) == 1 else None


def remove_lensing(expressions: Sequence[Any]) -> list[Any]:
    """Return ``expressions`` with the identity in place of every lensing operator."""

    def remove_operator(node: Expression) -> Any:
        operator, operand = _split_application(node)
        return operand if isinstance(operator, LensingOperator) else node

    return rewrite_graph(expressions, remove_operator)


def replace_default_tolerance(expression: Any, cmb: Expression, tolerance: float) -> Any:
    """Set ``tolerance`` in each lensing operator that has no explicit one and acts directly on ``cmb``."""

    def replace_tolerance(node: Expression) -> Any:
        operator, operand = _split_application(node)
        if isinstance(operator, LensingOperator) and not operator.has_explicit_tolerance and operand is cmb:
            return operator.replace(tolerance=tolerance) @ cmb
        return node

    return rewrite_graph([expression], replace_tolerance)[0]


def approximate_lensing(expressions: Sequence[Any]) -> list[Any]:
    """Return ``expressions`` with a fast approximation of every lensing operator, for preconditioners."""

    def approximate_operator(node: Expression) -> Any:
        operator, operand = _split_application(node)
        if isinstance(operator, LensingOperator):
            return operator.build_invertible_approximation(_PRECONDITIONER_TOLERANCE) @ operand
        if not isinstance(operator, Diagonal) or len(expressions) != 1:
            return node
        is_beam = operator.spin is None and operator.layout.basis.is_fourier
        inner_operator, unlensed = _split_application(operand)
        if is_beam and isinstance(inner_operator, LensingOperator):
            # A beam nearly commutes with lensing, and next to the prior covariance it needs no extra FFT.
            return inner_operator @ (operator @ unlensed)
        return node

    return rewrite_graph(expressions, approximate_operator)
