"""The state of all chains of a run, and the signature that identifies their posterior."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fieldlens.backends import FftPlans, export_plans, use_plans
from fieldlens.fields import Field
from fieldlens.inference.mcmc.chain_record import ChainRecord
from fieldlens.inference.mcmc.chain_state import ChainState
from fieldlens.inference.mcmc.sampler import Sampler
from fieldlens.inference.mixed_space.log_density import TargetDensity

# Away from the defaults, the log density and the parameters' values depend on every prior and every term.
_SIGNATURE_COORDINATE_OFFSET = 0.3


@dataclass(frozen=True)
class RunState:
    """The contents of a checkpoint. A run replaces it as a whole, so it is consistent at any interruption.

    Attributes:
        records: One for each group, which is one chain or one batch of chains.
        is_pooled: Whether the chains have pooled their tuning after warm-up.
        plans: The FFT plans that every worker uses.
        signature: The result of ``compute_signature``.
        seconds: The wall-clock time of each stage so far.
    """

    records: tuple[ChainRecord, ...]
    is_pooled: bool
    plans: FftPlans
    signature: list[float]
    seconds: Mapping[str, float]


def initialize_chains(sampler: Sampler, seed: int, group_count: int) -> list[ChainState]:
    """Return the initial state of each group. The state of a group does not depend on ``group_count``."""
    return [sampler.initialize_state(rng) for rng in np.random.default_rng(seed).spawn(group_count)]


def compute_signature(target: TargetDensity, initial_state: ChainState) -> list[float]:
    """Return the log density and each parameter's value near the first initial state, summed over the batch.

    This also evaluates the gradient, which creates every FFT plan that an iteration needs.
    """
    position = initial_state.position
    position = position.with_blocks(
        {name: position[name] - _SIGNATURE_COORDINATE_OFFSET for name in target.parameter_names}
    )
    point = target.evaluate(position, target.flows.plan_schedules(position), target.field_names)
    parameter_values = [value for value in point.values.values() if not isinstance(value, Field)]
    return [float(array.sum()) for array in (point.log_density, *parameter_values)]


def initialize_run(sampler: Sampler, seed: int, group_count: int) -> RunState:
    """Return the state of a run before its first iteration."""
    with use_plans(None):
        states = initialize_chains(sampler, seed, group_count)
        signature = compute_signature(sampler.target, states[0])
    return RunState(
        records=tuple(ChainRecord(state) for state in states),
        is_pooled=False,
        plans=export_plans(),
        signature=signature,
        seconds=dict.fromkeys(("setup", "warmup", "sampling"), 0.0),
    )
