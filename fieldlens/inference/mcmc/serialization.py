"""The tree of plain values and host arrays that an MCMC checkpoint stores. Its keys must not change."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from fieldlens.fields import Field
from fieldlens.inference.mcmc.chain_record import ChainRecord, PixelMoments
from fieldlens.inference.mcmc.chain_state import ChainState
from fieldlens.inference.mcmc.run_state import RunState
from fieldlens.inference.mcmc.settings import RunSettings
from fieldlens.inference.mixed_space.log_density import TargetDensity
from fieldlens.inference.mixed_space.mass_matrix import MassMatrix
from fieldlens.inference.mixed_space.parameter_coupling import CouplingDirection, ParameterCoupling
from fieldlens.inference.mixed_space.schedule_serialization import deserialize_schedules, serialize_schedules
from fieldlens.inference.mixed_space.state_vector import StateVector
from fieldlens.operators import Diagonal
from fieldlens.operators.diagonal_entries import DiagonalEntries, DiagonalLayout

type Tree = dict[str, Any]


def serialize_run(run_state: RunState, settings: RunSettings) -> Tree:
    """Return the tree of a checkpoint."""
    return {
        "records": [_serialize_record(record) for record in run_state.records],
        "tuned": run_state.is_pooled,
        "plans": run_state.plans,
        "signature": run_state.signature,
        "seconds": dict(run_state.seconds),
        "settings": asdict(settings),
    }


def deserialize_run(tree: Tree, target: TargetDensity) -> RunState:
    """Return the state in a checkpoint. The caller must first verify that it belongs to ``target``."""
    return RunState(
        records=tuple(_deserialize_record(record, target) for record in tree["records"]),
        is_pooled=tree["tuned"],
        plans=tuple(tree["plans"]),
        signature=tree["signature"],
        seconds=tree["seconds"],
    )


def _serialize_record(record: ChainRecord) -> Tree:
    state = record.state
    to_host = state.mass.device.to_host
    return {
        "position": dict(zip(state.position, map(to_host, state.position.arrays), strict=True)),
        "rng": state.rng.bit_generator.state,
        "mass": _serialize_mass_blocks(state.mass),
        "leads": _serialize_coupling(state.mass),
        "step_size": to_host(state.step_size),
        "passes": state.iteration_count,
        "duration": state.trajectory_length,
        "visited": state.warmup_draws,
        "schedules": serialize_schedules(state.schedules),
        "sums": record.sums,
        "parameters": record.parameters,
        "statistics": record.statistics,
        "moments": record.moments,
    }


def _deserialize_record(tree: Tree, target: TargetDensity) -> ChainRecord:
    device = target.device
    origin = target.build_origin()
    rng = np.random.default_rng(0)
    rng.bit_generator.state = tree["rng"]
    mass = MassMatrix(
        blocks=_deserialize_mass_blocks(tree["mass"], target, origin),
        backend=device.name,
        coupling=_deserialize_coupling(tree["leads"], target, origin),
    )
    state = ChainState(
        position=origin.with_arrays(device.asarray(tree["position"][name]) for name in origin),
        rng=rng,
        mass=mass,
        step_size=device.asarray(tree["step_size"]),
        iteration_count=tree["passes"],
        trajectory_length=tree["duration"],
        warmup_draws=tuple(tree["visited"]),
        schedules=deserialize_schedules(tree["schedules"]),
    )
    moments = {
        name: PixelMoments(draw_count, total, squared_total)
        for name, (draw_count, total, squared_total) in tree["moments"].items()
    }
    return ChainRecord(state, tree["sums"], tree["parameters"], tree["statistics"], moments)


def _serialize_mass_blocks(mass: MassMatrix) -> Tree:
    to_host = mass.device.to_host
    return {
        name: [to_host(block.entries.array), block.spin] if isinstance(block, Diagonal) else to_host(block)
        for name, block in mass.blocks.items()
    }


def _deserialize_mass_blocks(tree: Tree, target: TargetDensity, origin: StateVector) -> Mapping[str, Any]:
    blocks = {}
    for name, stored in tree.items():
        if isinstance(origin[name], Field):
            entries, spin = stored
            grid = origin[name].grid
            layout = DiagonalLayout(
                grid, grid.harmonic_basis, tuple(spin) if isinstance(spin, list) else spin
            )
            blocks[name] = Diagonal.from_entries(DiagonalEntries(target.device.asarray(entries), layout))
        else:
            blocks[name] = target.device.asarray(stored)
    return blocks


def _serialize_coupling(mass: MassMatrix) -> list[list[Any]]:
    return [
        [parameter_name, entry, field_name, mass.device.to_host(direction.array)]
        for parameter_name, entry, field_name, direction, _ in mass.coupling.directions
    ]


def _deserialize_coupling(
    stored: list[list[Any]], target: TargetDensity, origin: StateVector
) -> ParameterCoupling:
    directions = []
    for parameter_name, entry, field_name, array in stored:
        template = origin[field_name]
        direction = template.wrap(target.device.asarray(array), template.grid)
        prior = target.instrument_priors[parameter_name]
        directions.append(CouplingDirection(parameter_name, tuple(entry), field_name, direction, prior))
    return ParameterCoupling(tuple(directions))
