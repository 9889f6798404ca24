"""Checkpoints of L-BFGS, and the store that contains them and the simulations of a MAP estimate."""

import json
from collections.abc import Iterator, MutableMapping
from typing import TYPE_CHECKING

import numpy as np

from fieldlens.fields import Field
from fieldlens.inference.map_estimation.lbfgs import MAX_STEPS, CurvaturePair, LbfgsOptimizer, LbfgsState
from fieldlens.inference.mixed_space.log_density import EvaluatedPoint, TargetDensity
from fieldlens.inference.mixed_space.mass_matrix import MassMatrix
from fieldlens.inference.mixed_space.schedule_serialization import deserialize_schedules, serialize_schedules
from fieldlens.inference.mixed_space.state_vector import StateVector
from fieldlens.io.paths import PathLike, as_path
from fieldlens.runtime.array_store import ArrayStore
from fieldlens.runtime.checkpoint_timer import CheckpointTimer
from fieldlens.runtime.fingerprint import Tolerance, verify_fingerprint

if TYPE_CHECKING:
    from tqdm import tqdm

type Arrays = dict[str, np.ndarray]

_FINGERPRINT_TOLERANCE = Tolerance(relative=1e-4)  # covers float32 rounding on another processor


def serialize_field(field: Field) -> np.ndarray:
    """Return the modes of ``field`` in its harmonic basis, on the host."""
    geometry = field.grid
    return geometry.device.to_host(field.to(geometry.harmonic_basis).array)


def deserialize_field(array: np.ndarray, template: Field) -> Field:
    """Return the host ``array`` as a field with the space, basis and device of ``template``."""
    return template.wrap(template.grid.device.asarray(array), template.grid)


class LbfgsCheckpoint:
    """The entry ``name`` of ``store``, with the last saved state of an optimization of ``target``."""

    def __init__(self, store: MutableMapping[str, Arrays], name: str, target: TargetDensity) -> None:
        self._store = store
        self._name = name
        self._target = target
        self._timer = CheckpointTimer(is_initially_due=False)
        self._unsaved_state: LbfgsState | None = None

    def update(self, state: LbfgsState) -> None:
        """Record ``state`` as the latest, and save it if a checkpoint is due."""
        self._unsaved_state = state
        if self._timer.is_due():
            self.save()

    def save(self) -> None:
        """Write the latest state, unless it has been written."""
        if self._unsaved_state is not None:
            with self._timer.measure_save():
                self._store[self._name] = dict(self._serialize_state(self._unsaved_state))
            self._unsaved_state = None

    def _serialize_state(self, state: LbfgsState) -> Iterator[tuple[str, np.ndarray]]:
        to_host = self._target.device.to_host
        history = () if state.is_converged else state.history
        metadata = {
            "schedules": serialize_schedules(state.schedules),
            "distance_estimates": state.distance_estimates,
            "update_count": len(history),
            "is_from_origin": state.is_from_origin,
            "is_converged": state.is_converged,
        }
        yield "metadata", np.array(json.dumps(metadata))
        yield "scale", to_host(state.scale)
        yield "log_densities", np.array([to_host(value) for value in state.log_densities])
        vectors = {"position": state.position}
        for index, pair in enumerate(history):
            vectors[f"step {index}"] = pair.step
            vectors[f"gradient change {index}"] = pair.gradient_change
            yield f"weight {index}", to_host(pair.weight)
        for label, vector in vectors.items():
            for name in self._target.field_names:
                yield f"{label} {name}", serialize_field(vector[name])

    def load(self, start: StateVector) -> LbfgsState | None:
        """Return the saved state, if any. ``start`` supplies the fixed blocks of its position."""
        arrays = self._store.get(self._name)
        if arrays is None:
            return None
        metadata = json.loads(str(arrays["metadata"]))
        to_device = self._target.device.asarray

        def read_vector(label: str) -> StateVector:
            names = self._target.field_names
            fields = {name: deserialize_field(arrays[f"{label} {name}"], start[name]) for name in names}
            return StateVector(fields, start.batch_shape)

        def read_pair(index: int) -> CurvaturePair:
            return CurvaturePair(
                step=read_vector(f"step {index}"),
                gradient_change=read_vector(f"gradient change {index}"),
                weight=to_device(arrays[f"weight {index}"]),
            )

        return LbfgsState(
            position=start.with_blocks(read_vector("position")),
            schedules=deserialize_schedules(metadata["schedules"]),
            history=tuple(map(read_pair, range(metadata["update_count"]))),
            scale=to_device(arrays["scale"]),
            distance_estimates=tuple(metadata["distance_estimates"]),
            log_densities=tuple(map(to_device, arrays["log_densities"])),
            is_from_origin=metadata["is_from_origin"],
            is_converged=metadata["is_converged"],
        )


def maximize_with_checkpoint(
    optimizer: LbfgsOptimizer,
    start: StateVector,
    tolerance: float,
    checkpoint: LbfgsCheckpoint | None,
    *,
    is_origin: bool,
    max_steps: int = MAX_STEPS,
    progress_bar: "tqdm | None" = None,
) -> EvaluatedPoint:
    """Run a new ``optimizer``, which resumes from any ``checkpoint`` and saves to it even if it raises.

    If ``is_origin``, ``start`` has a potential of zero, and its other fields are Wiener filtered first.
    """
    state = None if checkpoint is None else checkpoint.load(start)
    if state is not None:
        optimizer.restore_state(state)
        start = state.position
        if state.is_converged:
            return optimizer.evaluate(start)
    elif is_origin:
        start = optimizer.apply_wiener_filters(start)
    try:
        return optimizer.maximize_log_density(
            start,
            tolerance,
            max_steps=max_steps,
            progress_bar=progress_bar,
            on_iterate=None if checkpoint is None else checkpoint.update,
            previous_distances=() if state is None else state.distance_estimates,
        )
    finally:
        if checkpoint is not None:
            checkpoint.save()


def _compute_target_fingerprint(target: TargetDensity, mass: MassMatrix, origin: StateVector) -> np.ndarray:
    """Return the log density and gradient norm at two points, which depend on the data, model and mixing."""
    schedules = target.flows.plan_schedules(origin)
    position = origin
    values = []
    for _ in range(2):
        point = target.evaluate(position, schedules, target.field_names)
        velocity = mass.compute_velocity(point.gradient)
        values += [point.log_density, point.gradient.dot(velocity)]
        position = position + 0.5 * velocity
    return np.concatenate([target.device.to_host(value).ravel() for value in values])


def open_map_store(
    out: PathLike,
    estimator_name: str,
    target: TargetDensity,
    mass: MassMatrix,
    origin: StateVector,
    tolerance: float,
) -> ArrayStore:
    """Open the store in ``out``. Raises ``InputError`` if this estimator has used it for another problem."""
    directory = as_path(out)
    store = ArrayStore(directory)
    current = np.append(_compute_target_fingerprint(target, mass, origin), tolerance)
    stored = store.setdefault(f"{estimator_name}-inputs", {"fingerprint": current})["fingerprint"]
    verify_fingerprint(
        {"target": stored[:-1], "tolerance": stored[-1]},
        {"target": current[:-1], "tolerance": current[-1]},
        f"{directory}: the stored {estimator_name} MAP estimate",
        tolerances={"target": _FINGERPRINT_TOLERANCE, "tolerance": _FINGERPRINT_TOLERANCE},
        descriptions={"target": "the model, data or mixing"},
    )
    return store
