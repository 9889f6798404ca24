"""The division of a flow into time steps, and of each step into series terms."""

from dataclasses import dataclass
from typing import NamedTuple


class Step(NamedTuple):
    """A Taylor series about the time ``t``, summed at ``t + h`` through the power ``term_count``.

    The last terms are multiplied by ``tail_weights``, which compensate for the truncated terms.
    Checkpoints store the fields in this order.
    """

    t: float
    h: float
    term_count: int
    tail_weights: tuple[float, ...] = ()

    @property
    def weights(self) -> tuple[float, ...]:
        """The weight of each power, from 0 to ``term_count``."""
        return (1.0,) * (self.term_count + 1 - len(self.tail_weights)) + self.tail_weights


@dataclass(frozen=True)
class Schedule:
    """The time steps of one flow.

    Attributes:
        steps: The steps from t = 0 to 1, or from 1 to 0 for an inverse flow.
        deflection_norm: For a schedule of ``FrozenFlows``, the ``PotentialDerivatives.deflection_norm`` that
            it was planned for.
    """

    steps: tuple[Step, ...]
    deflection_norm: float = 0.0

    @property
    def term_count(self) -> int:
        """The total number of terms. Each costs one spatial gradient of the field."""
        return sum(step.term_count for step in self.steps)
