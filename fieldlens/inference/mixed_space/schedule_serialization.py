"""The form in which the checkpoints of MCMC and L-BFGS store the schedules of the lensing flows."""

from collections.abc import Mapping
from typing import Any

from fieldlens.lensing.lenseflow.schedule import Schedule, Step


def serialize_schedules(schedules: Mapping[str, Schedule]) -> dict[str, list[Any]]:
    """Convert schedules to values that JSON can encode."""
    return {name: [schedule.steps, schedule.deflection_norm] for name, schedule in schedules.items()}


def deserialize_schedules(stored: Mapping[str, list[Any]]) -> dict[str, Schedule]:
    """Invert ``serialize_schedules``. JSON decodes its tuples as lists."""
    schedules = {}
    for name, (stored_steps, deflection_norm) in stored.items():
        steps = [Step(t, h, term_count, tuple(weights)) for t, h, term_count, weights in stored_steps]
        schedules[name] = Schedule(tuple(steps), deflection_norm)
    return schedules
