"""The interface through which a flow operator and its step control integrate a stack of maps."""

from collections.abc import Iterator
from typing import Any, Literal, Protocol

from fieldlens.backends import Array
from fieldlens.fields import Grid
from fieldlens.lensing.lenseflow.schedule import Schedule, Step

# What the forward pass stores for the gradient, in increasing order of memory: nothing, the initial state of
# each step, every term, or every term with its two spatial derivatives.
type TapeMode = Literal["none", "states", "terms", "derivatives"]


class FlowIntegrator(Protocol):
    """Sums the Taylor series in t of a flow, for maps of shape ``(batch_size, plane_count, ny, nx)``.

    Args:
        derivatives: The derivatives of each batch element's potential, of shape ``(batch_size, ny, n, nx)``.
        grid: The grid of the maps.
        plane_count: The number of maps per batch element.
    """

    def __init__(self, derivatives: Array, grid: Grid, plane_count: int) -> None: ...

    def run_forward(
        self, schedule: Schedule, maps: Array, out: Array, tape_mode: TapeMode = "none"
    ) -> list[Any]:
        """Write the flow of ``maps`` to ``out``, and return the tape for ``pull_back``."""

    def run_adjoint(self, schedule: Schedule, maps: Array, out: Array) -> None:
        """Write the adjoint flow of ``maps`` to ``out``."""

    def pull_back(self, tape: list[Any], maps: Array, out: Array, derivatives_gradient: Array) -> None:
        """Run the adjoint flow, consuming ``tape``, and accumulate into ``derivatives_gradient``."""

    def iter_terms(self, maps: Array, step: Step) -> Iterator[Array]:
        """Yield copies of the terms c_1, c_2, ... of one step, for inner products.

        Each is reshaped to ``(batch_size, 1, ny, plane_count * nx)``.
        """


def exhaust_iterator(iterator: Iterator[object]) -> None:
    """Run a generator to its end for its side effects."""
    for _ in iterator:
        pass
