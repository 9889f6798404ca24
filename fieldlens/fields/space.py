"""The vector space of fields of one spin on one grid."""

from dataclasses import dataclass

import numpy as np

from fieldlens.errors import InputError
from fieldlens.fields.basis import Basis
from fieldlens.fields.field import Field, Spin, get_field_class
from fieldlens.fields.grid import Grid


@dataclass(frozen=True)
class Space:
    """The vector space of all fields of one spin on one grid, in any basis.

    Args:
        grid: The pixelization.
        spin: 0 for a scalar, 2 for polarization, or ``(0, 2)`` for temperature with polarization.

    Raises:
        InputError: If ``grid`` is not a ``Grid``, or ``spin`` has another value.
    """

    grid: Grid
    spin: Spin = 0

    def __post_init__(self) -> None:
        if not isinstance(self.grid, Grid):
            raise InputError(f"grid must be a Grid; got {type(self.grid).__name__}")
        if self.spin not in (0, 2, (0, 2)):
            raise InputError(
                f"spin must be 0, 2, or (0, 2) for temperature with polarization; got {self.spin!r}"
            )

    @classmethod
    def from_field(cls, field: Field) -> "Space":
        """Return the space that contains a field.

        Args:
            field: A field in any basis. Its batch shape is ignored.

        Returns:
            The space with the grid and spin of ``field``.
        """
        return cls(field.grid, field.spin)

    @property
    def component_count(self) -> int:
        """The number of components, which is 1, 2 or 3."""
        return len(get_field_class(self.spin, Basis.STOKES_MAP).components)

    @property
    def dimension(self) -> int:
        """The number of real degrees of freedom of one field."""
        return self.component_count * self.grid.size

    @property
    def map_shape(self) -> tuple[int, ...]:
        """The shape of one field in a pixel basis, ``(ny, nx)`` or ``(component_count, ny, nx)``."""
        return get_field_class(self.spin, Basis.STOKES_MAP).get_core_shape(self.grid)

    def zeros(self, batch: tuple[int, ...] = (), basis: Basis = Basis.STOKES_MAP) -> Field:
        """Create a field of zeros.

        Args:
            batch: The batch shape.
            basis: The basis of the result.

        Returns:
            A field of this space, with the grid's precision and device.
        """
        grid = self.grid
        field_class = get_field_class(self.spin, basis)
        dtype = grid.complex_dtype if basis.is_fourier else grid.dtype
        return field_class.wrap(grid.device.xp.zeros(batch + field_class.get_core_shape(grid), dtype), grid)

    def white_noise(self, rng: np.random.Generator | int | None, batch: tuple[int, ...] = ()) -> Field:
        """Draw Gaussian white noise of unit variance per pixel, whose covariance is the identity operator.

        On the CPU, a seed gives the same realization at either precision. A GPU gives a different one.

        Args:
            rng: A NumPy generator, which is advanced, or a seed. None gives an unseeded draw.
            batch: The batch shape. The elements are independent.

        Returns:
            A ``Map``, ``QUMap`` or ``TQUMap`` whose array has the shape ``(*batch, *map_shape)``.
        """
        grid = self.grid
        field_class = get_field_class(self.spin, Basis.STOKES_MAP)
        shape = batch + field_class.get_core_shape(grid)
        pixels = grid.device.standard_normal(np.random.default_rng(rng), shape, grid.dtype)
        return field_class.wrap(pixels, grid)

    def require_field(self, value: object, name: str) -> None:
        """Require that a value is a field of this space.

        Args:
            value: The object to validate. Any basis and batch shape are valid.
            name: The name of the parameter, with which the message starts.

        Raises:
            InputError: If ``value`` is not a field, or has another spin or grid.
        """
        if not isinstance(value, Field) or value.spin != self.spin:
            raise InputError(f"{name} must be a field of spin {self.spin}; got {type(value).__name__}")
        if value.grid != self.grid:
            raise InputError(f"{name} must be on {self.grid}; got a field on {value.grid}")
