"""The symbols of a model: latent fields, observed fields and parameters."""

import numpy as np
from numpy.typing import ArrayLike

from fieldlens.backends import AnyArray, Array, freeze_array
from fieldlens.errors import InputError
from fieldlens.expressions import Symbol
from fieldlens.fields import Field, Grid, Space, Spin, convert_quantity
from fieldlens.model.priors import Prior


class FieldVariable(Symbol):
    """A symbol whose values are fields of one space."""

    space: Space

    def validate_value(self, value: Field) -> Field:
        """Return ``value``. Raises ``InputError`` unless it is a field of this symbol's grid and spin."""
        self.space.require_field(value, self.name)
        return value


class Latent(FieldVariable):
    """An unobserved field that is inferred, such as the unlensed CMB or the lensing potential.

    Arithmetic and operators applied to it give expressions. A ``Posterior`` needs a ``Normal`` for it.

    Args:
        name: The keyword by which its values are passed and returned. It must be unique in a model.
        grid: The pixelization of its values.
        spin: 0 for a scalar, 2 for polarization, or ``(0, 2)`` for temperature with polarization.

    Raises:
        InputError: If ``name`` is not a non-empty string, or ``grid`` or ``spin`` is invalid.
    """

    def __init__(self, name: str, grid: Grid, spin: Spin = 0) -> None:
        super().__init__(name, Space(grid, spin))


class Observed(FieldVariable):
    """A field with a known value: data if a model has a ``Normal`` for it, or else a named constant.

    Args:
        name: The keyword by which ``Posterior.with_data`` replaces its value. It must be unique in a model.
        value: The field, in any basis. Its batch axes index independent data sets.

    Raises:
        InputError: If ``name`` is not a non-empty string, or ``value`` is not a field of finite numbers.
    """

    def __init__(self, name: str, value: Field) -> None:
        if not isinstance(value, Field):
            raise InputError(
                f"Observed: value must be a field, such as QUMap(array, grid); got {type(value).__name__}"
            )
        super().__init__(name, Space.from_field(value))
        self.value = self.validate_value(value)

    def get_example_value(self) -> Field:
        """Return ``value``, which determines the basis of expressions of this symbol."""
        return self.value

    def validate_value(self, value: Field) -> Field:
        """Validate a new value of this field.

        Args:
            value: A field in any basis.

        Returns:
            ``value``, unchanged.

        Raises:
            InputError: If ``value`` has another grid or spin, or contains NaN or infinity.
        """
        super().validate_value(value)
        if not np.isfinite(value.array).all():
            raise InputError(f"{self.name} contains NaN or infinity: set those pixels to zero and mask them")
        return value


def _is_parameter_shape(shape: object) -> bool:
    return (
        isinstance(shape, tuple)
        and len(shape) <= 1
        and all(isinstance(length, int) and length > 0 for length in shape)
    )


class Parameter(Symbol):
    """A real number or vector in a model. It is inferred if it has a prior, and is otherwise fixed.

    Arithmetic with it gives expressions. The entries of a vector ``beta`` are ``beta[0]``, ``beta[1]`` and
    so on. Any axes of a value that precede ``shape`` are a batch.

    Args:
        name: The keyword by which its values are passed and returned. It must be unique in a model.
        default: The value that is used when none is passed. One number fills every entry of a vector.
        prior: A prior such as ``Uniform`` or ``Gaussian``, which applies to each entry independently.
        shape: ``()`` for a number, or ``(n,)`` for a vector.

    Raises:
        InputError: If ``name``, ``prior`` or ``shape`` is invalid, or ``default`` is not finite, has another
            shape, has a physical unit, or lies outside the prior.

    Example:
        >>> A_phi = fl.Parameter("A_phi", 1.0, prior=fl.Uniform(0, 3))
    """

    def __init__(
        self, name: str, default: ArrayLike, prior: Prior | None = None, shape: tuple[int, ...] = ()
    ) -> None:
        if not _is_parameter_shape(shape):
            raise InputError(f"the shape of {name} must be () or (n,); got {shape!r}")
        if prior is not None and not isinstance(prior, Prior):
            raise InputError(f"the prior of {name} must be a Prior such as Uniform(0, 3); got {prior!r}")
        super().__init__(name, None, shape)
        self.prior = prior
        default = convert_quantity(default, f"the default of {name}")
        default_entries = np.full(shape, default) if np.isscalar(default) else default
        self.default: Array = freeze_array(self.validate_value(default_entries))
        if np.shape(self.default) != shape:
            raise InputError(
                f"the default of {name} must have the shape {shape}; got {np.shape(default)}. "
                "Declare a vector with shape=(n,)"
            )
        if prior is not None and not np.all(np.isfinite(prior.logpdf(self.default))):
            raise InputError(f"the default of {name}, {default!s}, lies outside its prior {prior}")

    def get_example_value(self) -> Array:
        """Return ``default``."""
        return self.default

    def validate_value(self, value: ArrayLike | Array) -> Array:
        """Validate a value of this parameter. It is not compared with the prior.

        Args:
            value: Dimensionless numbers of shape ``(*batch_shape, *shape)``.

        Returns:
            A float64 copy of ``value``.

        Raises:
            InputError: Unless ``value`` consists of finite real numbers and its shape ends in ``shape``.
        """
        value = convert_quantity(value, self.name)
        array: Array = value
        if not isinstance(value, AnyArray):
            array = np.array(None if isinstance(value, Field) else value)  # None fails the dtype check
        if array.dtype.kind not in "iuf" or not np.isfinite(array).all():
            raise InputError(f"{self.name} must be finite real numbers; got {value!r:.80}")
        if self.shape and array.shape[-1:] != self.shape:
            raise InputError(
                f"{self.name} has {self.shape[0]} entries, so its shape must end in {self.shape}; "
                f"got {array.shape}"
            )
        return array.astype(np.float64)[()]
