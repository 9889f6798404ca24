"""The input and output arrays of one application of a lensing operator."""

from collections.abc import Iterator

import numpy as np

from fieldlens.backends import Array
from fieldlens.errors import InputError
from fieldlens.fields import Basis, Field
from fieldlens.lensing.potential_derivatives import PotentialDerivatives


class MapStack:
    """The Stokes maps of a field, broadcast against a batch of potentials and flattened to one batch axis.

    Args:
        derivatives: The derivatives of the potentials.
        field: The input field.
        min_batch_shape: A further batch shape to broadcast against.

    Attributes:
        batch_shape: The broadcast batch shape, before flattening.
        plane_count: The number of Stokes maps per batch element.
        inputs: The maps, of shape ``(batch_size, plane_count, ny, nx)``.
        outputs: An uninitialized array of the same shape, for the operator to fill.
    """

    def __init__(
        self, derivatives: PotentialDerivatives, field: Field, min_batch_shape: tuple[int, ...] = ()
    ) -> None:
        field = field.to(Basis.STOKES_MAP)
        self._field_class = type(field)
        self._grid = field.grid
        device = field.grid.device
        try:
            self.batch_shape = np.broadcast_shapes(
                field.batch_shape, derivatives.batch_shape, min_batch_shape
            )
        except ValueError:
            raise InputError(
                f"the batch shapes of phi, {derivatives.batch_shape}, and of the field, {field.batch_shape}, "
                "do not broadcast"
            ) from None
        planes = field.planes
        self.plane_count = planes.shape[-3]
        core_shape = planes.shape[-3:]
        self.inputs = device.xp.broadcast_to(planes, (*self.batch_shape, *core_shape)).reshape(
            -1, *core_shape
        )
        self.outputs = device.empty(self.inputs.shape, self._grid.dtype)

        self._derivatives = derivatives.flatten_batch()
        self._broadcast_indices = None  # None if each batch element has its own potential
        if len(self._derivatives) != len(self.inputs):
            indices = device.xp.arange(len(self._derivatives)).reshape(derivatives.batch_shape)
            self._broadcast_indices = device.xp.broadcast_to(indices, self.batch_shape).reshape(-1)

    @property
    def potential_indices(self) -> Array:
        """For each batch element, the index of its potential in the flattened batch of potentials."""
        return range(len(self.inputs)) if self._broadcast_indices is None else self._broadcast_indices

    def iter_chunks(self) -> Iterator[tuple[Array, slice]]:
        """Split the batch into chunks that suit the device, and yield each one's derivatives and slice."""
        for chunk in self._grid.device.iter_chunks(len(self.inputs), self._grid.shape):
            indices = chunk if self._broadcast_indices is None else self._broadcast_indices[chunk]
            yield self._derivatives[indices], chunk

    def allocate_derivatives_gradient(self) -> Array:
        """Return zeros for the gradient with respect to the derivatives, one set per batch element."""
        shape = (len(self.inputs), *self._derivatives.shape[1:])
        return self._grid.device.xp.zeros(shape, self._grid.dtype)

    def unflatten_batch(self, array: Array) -> Array:
        """Reshape the first axis of ``array`` to ``batch_shape``."""
        return array.reshape(*self.batch_shape, *array.shape[1:])

    def wrap_outputs(self) -> Field:
        """Return ``outputs`` as a field, without a copy."""
        return self._field_class.from_planes(self.unflatten_batch(self.outputs), self._grid)
