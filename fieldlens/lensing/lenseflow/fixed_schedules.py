"""Turns the schedules of the flows in an expression into inputs.

A term count chosen from the current potential would make a log density discontinuous in the potential, which
breaks detailed balance. With the schedules as inputs, a sampler can choose them once and keep them fixed.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from fieldlens.errors import LensError
from fieldlens.expressions import Call, Expression, Operand, Program, Symbol, Value, rewrite_graph
from fieldlens.lensing.lenseflow.operator import LenseFlow
from fieldlens.lensing.lenseflow.schedule import Schedule
from fieldlens.lensing.potential_derivatives import PotentialDerivatives
from fieldlens.operators import Operator
from fieldlens.operators.application import Apply

_MAX_GROWTH_RATIO = 1.15


class _ScheduleSymbolInserter:
    """Rewrites graph nodes so that each flow along a symbolic potential has a symbolic schedule.

    Flows with the same potential, tolerance and direction share a symbol.
    """

    def __init__(self) -> None:
        self.flows_by_schedule_name: dict[str, LenseFlow] = {}
        self._symbols: dict[tuple[int, float, bool], Symbol] = {}

    def rewrite_node(self, node: Expression) -> Expression:
        if not (isinstance(node, Call) and isinstance(node.rule, Apply)):
            return node
        operator = self._rewrite_argument(node.rule.operator)
        return node if operator.is_same(node.rule.operator) else operator @ node.arguments[0]

    def _rewrite_argument(self, argument: Any) -> Any:
        """Rewrite the flows in an operator, or in any argument of one, recursively."""
        if isinstance(argument, tuple) and any(isinstance(element, Operator) for element in argument):
            return tuple(map(self._rewrite_argument, argument))
        if not isinstance(argument, Operator) or not argument.expressions:
            return argument
        if isinstance(argument, LenseFlow):
            return argument.replace(fixed_schedule=self._get_symbol(argument))
        nested_arguments = {name: self._rewrite_argument(value) for name, value in argument.arguments.items()}
        return argument.replace(**nested_arguments)

    def _get_symbol(self, flow: LenseFlow) -> Symbol:
        key = id(flow.potential_derivatives), flow.tolerance, flow.inverted
        if key not in self._symbols:
            name = f"schedule {len(self._symbols)}"  # checkpoints store these names
            self._symbols[key] = Symbol(name)
            self.flows_by_schedule_name[name] = flow
        return self._symbols[key]


def _plan_with_margin(flow: LenseFlow, derivatives: PotentialDerivatives) -> Schedule:
    """Plan for the potential times ``flow.schedule_margin``, or without a margin if that has a caustic."""
    margin = flow.schedule_margin
    try:
        schedule = flow.plan_schedule(derivatives * margin, measure=True)
    except LensError:
        schedule = flow.plan_schedule(derivatives, measure=True)
        margin = 1.0
    return replace(schedule, deflection_norm=derivatives.deflection_norm * margin)


class FrozenFlows:
    """Expressions in which each flow along a symbolic potential takes its schedule as an input.

    Attributes:
        expressions: The rewritten expressions. Evaluating them requires a ``Schedule`` for each new symbol.
        flows_by_schedule_name: The original flow for the name of each new symbol.
    """

    def __init__(self, expressions: list[Operand]) -> None:
        inserter = _ScheduleSymbolInserter()
        self.expressions = rewrite_graph(expressions, inserter.rewrite_node)
        self.flows_by_schedule_name = inserter.flows_by_schedule_name
        self._derivative_programs = {
            name: Program(flow.potential_derivatives) for name, flow in self.flows_by_schedule_name.items()
        }

    def _iter_potential_derivatives(
        self, values: Mapping[str, Value], schedules: Mapping[str, Schedule]
    ) -> Iterator[tuple[str, LenseFlow, PotentialDerivatives]]:
        """Yield each schedule's name, flow and evaluated potential.

        A potential may depend on an earlier flow, so the caller must add each schedule to ``schedules``
        before it requests the next item.
        """
        for name, flow in self.flows_by_schedule_name.items():
            (derivatives,) = self._derivative_programs[name].evaluate({**values, **schedules})
            yield name, flow, derivatives

    def plan_schedules(self, values: Mapping[str, Value], with_margin: bool = True) -> dict[str, Schedule]:
        """Plan a schedule for each flow at ``values``, by symbol name.

        With ``with_margin``, each also meets its tolerance for a potential ``schedule_margin`` times larger.
        """
        schedules: dict[str, Schedule] = {}
        for name, flow, derivatives in self._iter_potential_derivatives(values, schedules):
            if with_margin:
                schedules[name] = _plan_with_margin(flow, derivatives)
            else:
                schedules[name] = flow.plan_schedule(derivatives)
        return schedules

    def extend_schedules(
        self,
        values: Mapping[str, Value],
        schedules: Mapping[str, Schedule],
        max_growth_ratio: float | None = None,
    ) -> dict[str, Schedule]:
        """Return a copy of ``schedules`` with each missing or insufficient one planned again at ``values``.

        A series that is too short can reduce the norm of the CMB field. That favours an even larger
        potential, and traps a chain.

        Args:
            values: The values of the symbols.
            schedules: The current schedules, by symbol name.
            max_growth_ratio: A schedule is insufficient if the deflection norm exceeds the one that it was
                planned for by more than this factor. Defaults to ``_MAX_GROWTH_RATIO``.
        """
        max_growth_ratio = max_growth_ratio or _MAX_GROWTH_RATIO
        extended = dict(schedules)
        for name, flow, derivatives in self._iter_potential_derivatives(values, extended):
            current = extended.get(name)
            if current is None or derivatives.deflection_norm > max_growth_ratio * current.deflection_norm:
                extended[name] = _plan_with_margin(flow, derivatives)
        return extended
