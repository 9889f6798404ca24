"""The base class of fields of every spin and basis."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self, overload

import numpy as np
from numpy.typing import ArrayLike

from fieldlens.backends import AnyArray, Array, freeze_array
from fieldlens.errors import InputError
from fieldlens.fields import rules
from fieldlens.fields.basis import Basis
from fieldlens.fields.grid import Grid, symmetrize_modes
from fieldlens.fields.units import DIMENSIONLESS, convert_quantity

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# 0 is a scalar such as T or phi, 2 is polarization, and (0, 2) is temperature with polarization.
type Spin = int | tuple[int, int]

# The units of CMB maps, noise depths, lensing potentials and masks.
_FIELD_UNITS = ("uK", "uK arcmin", "rad2", DIMENSIONLESS)
_FIELD_CLASSES: dict[tuple[Spin, Basis], type["Field"]] = {}
_DISPATCH_TOKENS: dict[type["Field"], "Field"] = {}


def get_field_class(spin: Spin, basis: Basis) -> type["Field"]:
    """Return the class of fields of ``spin`` in ``basis``. At spin 0 the Stokes and EB bases coincide."""
    if spin == 0:
        basis = Basis.STOKES_FOURIER if basis.is_fourier else Basis.STOKES_MAP
    return _FIELD_CLASSES[spin, basis]


def _get_dispatch_token(field_class: type["Field"]) -> "Field":
    """Return an uninitialized instance, which represents ``field_class`` in dispatch on argument types."""
    if field_class not in _DISPATCH_TOKENS:
        _DISPATCH_TOKENS[field_class] = object.__new__(field_class)
    return _DISPATCH_TOKENS[field_class]


class Field:
    """A real field on a grid, stored as an array in the basis that its class defines.

    Construct one of the subclasses, such as ``Map``, ``QUMap`` or ``EBFourier``. A field stays in its basis
    until an operation needs another. Fields are immutable: the constructor copies its array, and on the CPU
    ``array`` is read-only.

    ``+``, ``-``, ``*``, ``/`` and ``**`` act on the pixels of T, Q and U, whatever the bases of the operands.
    The other operand can be a field, a number, or an array of one number per batch element. A spin-0 factor
    multiplies every component. ``field["B"]`` selects a component, ``field["P"]`` the polarization, and any
    other index selects from the batch axes.

    Args:
        array: The pixels or Fourier modes, of shape ``(*batch_shape, *get_core_shape(grid))``. It is
            converted to the grid's precision and device. An astropy quantity is converted to uK, uK arcmin,
            rad^2 or a dimensionless number. Fourier modes follow ``numpy.fft.rfft2``, and are projected
            onto those of a real map.
        grid: The pixelization.

    Attributes:
        array: The NumPy or CuPy array.
        grid: The pixelization.
        spin: 0 for a scalar, 2 for polarization, or ``(0, 2)`` for temperature with polarization.
        basis: The ``Basis`` of ``array``.
        components: The names along the component axis, such as ``("Q", "U")``. A scalar has the one name
            ``"T"``, and no component axis.

    Raises:
        InputError: If ``grid`` is not a ``Grid``, or ``array`` has the wrong shape or unit, contains masked
            values, or is complex in a pixel basis.
    """

    spin: ClassVar[Spin]
    basis: ClassVar[Basis]
    components: ClassVar[tuple[str, ...]]

    __slots__ = ("_basis_cache", "array", "grid")
    __array_ufunc__ = None  # an array on the left of an operator defers to this class

    array: Array
    grid: Grid
    _basis_cache: dict[type["Field"], "Field"] | None

    def __init_subclass__(cls) -> None:
        if "components" in vars(cls):
            _FIELD_CLASSES.setdefault((cls.spin, cls.basis), cls)

    def __init__(self, array: ArrayLike | Array, grid: Grid) -> None:
        name = type(self).__name__
        if not isinstance(grid, Grid):
            raise InputError(f"{name}: grid must be a Grid; got {type(grid).__name__}")
        if isinstance(array, Field):
            raise InputError(
                f"{name}: array must be an array; got {type(array).__name__}. "
                f"To change the basis of a field, use field.to({name})"
            )
        values = convert_quantity(array, name, *_FIELD_UNITS)
        if not isinstance(values, AnyArray):
            values = np.asarray(values)
        core_shape = self.get_core_shape(grid)
        if values.shape[-len(core_shape) :] != core_shape:
            raise InputError(
                f"{name}: on {grid} the shape of array must end in {core_shape}; got {values.shape}"
            )
        is_fourier = self.basis.is_fourier
        if values.dtype.kind == "c" and not is_fourier:
            raise InputError(f"{name}: array must be real; got dtype {values.dtype}")
        values = grid.device.asarray(values, grid.complex_dtype if is_fourier else grid.dtype).copy()
        if is_fourier:
            symmetrize_modes(values, grid)
        _initialize_field(self, values, grid)

    def __setattr__(self, name: str, value: object) -> None:
        if name in ("array", "grid"):
            raise AttributeError(
                f"cannot set {name}: fields are immutable. Create one with {type(self).__name__}(array, grid)"
            )
        super().__setattr__(name, value)

    def __setstate__(self, state: tuple[dict[str, object] | None, dict[str, object]]) -> None:
        subclass_attributes, slots = state
        for name, value in ((subclass_attributes or {}) | slots).items():
            object.__setattr__(self, name, value)
        freeze_array(self.array)

    def __array__(self, dtype: object = None, copy: bool | None = None) -> NoReturn:
        pixel_class = get_field_class(self.spin, Basis.STOKES_MAP).__name__
        raise TypeError(
            f"a {type(self).__name__} is not converted to an array implicitly: "
            f"use field.to({pixel_class}).array for its pixels"
        )

    @classmethod
    def get_core_shape(cls, grid: Grid) -> tuple[int, ...]:
        """Return the shape of ``array`` without its batch axes.

        Args:
            grid: The pixelization.

        Returns:
            ``grid.shape`` or ``grid.fourier_shape``, preceded by the number of components unless the spin
            is 0.
        """
        plane_shape = grid.fourier_shape if cls.basis.is_fourier else grid.shape
        return plane_shape if cls.spin == 0 else (len(cls.components), *plane_shape)

    @classmethod
    def wrap(cls, array: Array, grid: Grid) -> Self:
        """Create a field without validating or copying its array.

        Args:
            array: A contiguous array with the shape, dtype and device that the constructor would give it.
                It becomes read-only. The caller must not write to its memory through another view.
            grid: The pixelization.

        Returns:
            A field of this class that shares ``array``.
        """
        field = object.__new__(cls)
        _initialize_field(field, array, grid)
        return field

    @classmethod
    def from_planes(cls, planes: Array, grid: Grid) -> Self:
        """Create a field as ``wrap`` does, from an array that has a component axis even at spin 0.

        Args:
            planes: An array of shape ``(*batch_shape, len(components), ny, n)``, as in ``planes``.
            grid: The pixelization.

        Returns:
            A field of this class that shares the memory of ``planes``.
        """
        return cls.wrap(planes[..., 0, :, :] if cls.spin == 0 else planes, grid)

    @property
    def planes(self) -> Array:
        """A view of ``array`` with a component axis at position -3, even at spin 0."""
        return self.array[..., None, :, :] if self.spin == 0 else self.array

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of the leading axes, which index independent fields. It is ``()`` for a single field."""
        return self.array.shape[: -2 if self.spin == 0 else -3]

    @overload
    def to[AnyField: Field](self, target: type[AnyField]) -> AnyField: ...
    @overload
    def to(self, target: Basis) -> "Field": ...
    def to(self, target: "type[Field] | Basis") -> "Field":
        """Convert the field to another basis.

        Args:
            target: A field class of the same spin, such as ``EBFourier``, or a ``Basis``.

        Returns:
            The same field in that basis. It is ``self`` if no conversion is needed.

        Raises:
            InputError: If ``target`` is a class of another spin.
        """
        field_class = get_field_class(self.spin, target) if isinstance(target, Basis) else target
        if type(self) is field_class:
            return self
        if getattr(field_class, "spin", None) != self.spin:
            raise InputError(
                f"cannot convert {type(self).__name__} to {getattr(field_class, '__name__', field_class)}: "
                f"target must have spin {self.spin}. Select a component first, such as "
                f"field[{self.components[0]!r}]"
            )
        if self._basis_cache is None:
            return rules.convert(self, _get_dispatch_token(field_class))
        if field_class not in self._basis_cache:
            self._basis_cache[field_class] = rules.convert(self, _get_dispatch_token(field_class))
        return self._basis_cache[field_class]

    def to_backend(self, backend: str) -> Self:
        """Copy the field to another device.

        Args:
            backend: ``"cpu"`` or ``"cuda"``.

        Returns:
            The same field on a grid with that backend. It is ``self`` if the backend is unchanged.

        Raises:
            InputError: If ``backend`` is unknown or unavailable.
        """
        if backend == self.grid.backend:
            return self
        grid = self.grid.replace(backend=backend)
        return self.wrap(grid.device.asarray(self.grid.device.to_host(self.array)), grid)

    def to_fourier(self) -> "Field":
        """Convert the field to Fourier modes of the same components.

        Returns:
            Modes of Q and U for a field in a Stokes basis, and modes of E and B otherwise.
        """
        return self.to(Basis.STOKES_FOURIER if self.basis <= Basis.STOKES_FOURIER else Basis.EB_FOURIER)

    def remembering(self) -> Self:
        """Enable the caching of basis conversions, which saves FFTs on a field that is used repeatedly.

        Returns:
            A field that shares ``array``, and stores every result of ``to`` for its own lifetime.
        """
        if self._basis_cache is not None:
            return self
        field = self.wrap(self.array, self.grid)
        _set_basis_cache(field, {})
        return field

    @property
    def caches_bases(self) -> bool:
        """Whether the field caches its basis conversions, as a result of ``remembering`` does."""
        return self._basis_cache is not None

    def __getitem__(self, key: Any) -> "Field":
        """Select a component by name (``"Q"``, ``"B"``, or ``"P"`` for polarization), or batch elements."""
        if isinstance(key, str):
            return self._select_component(key)
        if not self.batch_shape:
            raise IndexError("the field has no batch axis; index field.array to select pixels")
        core_slices = (slice(None),) * (self.array.ndim - len(self.batch_shape))
        index = (*key, *core_slices) if isinstance(key, tuple) else (key, *core_slices)
        return self.wrap(self.grid.device.asarray(self.array[index], self.array.dtype), self.grid)

    def __iter__(self) -> Iterator["Field"]:
        """Iterate over the first batch axis."""
        if not self.batch_shape:
            raise TypeError(f"the field has no batch axis; for a component use field[{self.components[0]!r}]")
        return (self[index] for index in range(self.batch_shape[0]))

    def _select_component(self, name: str) -> "Field":
        """Return one component, in pixels or Fourier modes according to the basis of this field."""
        source = self
        if name == "P" and self.spin != 0:
            spin = 2
            plane_slice = slice(-2, None)
        else:
            if self.spin != 0 and name in ("Q", "U", "E", "B") and name not in self.components:
                source = self.to(Basis.EB_FOURIER if name in "EB" else Basis.STOKES_FOURIER)
            if name not in source.components:
                raise InputError(f"a {type(self).__name__} has no component {name!r}")
            spin = 0
            index = source.components.index(name)
            plane_slice = slice(index, index + 1)
        planes = self.grid.device.asarray(source.planes[..., plane_slice, :, :], source.array.dtype)
        component = get_field_class(spin, source.basis).from_planes(planes, self.grid)
        if source is not self and not self.basis.is_fourier:
            return component.to(Basis.STOKES_MAP)
        return component

    # The other operand can have any type that has a rule on the dispatcher.
    def __add__(self, other: Any) -> "Field":
        return rules.add(self, other)

    def __radd__(self, other: Any) -> "Field":
        return rules.add(self, other)

    def __sub__(self, other: Any) -> "Field":
        return rules.subtract(self, other)

    def __rsub__(self, other: Any) -> "Field":
        return rules.add(-self, other)

    def __mul__(self, other: Any) -> "Field":
        return rules.multiply(self, other)

    def __rmul__(self, other: Any) -> "Field":
        return rules.multiply(self, other)

    def __rmatmul__(self, other: Any) -> "Field":
        """Treat a number as that multiple of the identity operator."""
        return rules.multiply(self, other) if np.isscalar(other) else NotImplemented

    def __truediv__(self, other: Any) -> "Field":
        return rules.divide(self, other)

    def __rtruediv__(self, other: Any) -> "Field":
        return rules.multiply(self**-1, other)

    def __pow__(self, exponent: float) -> "Field":
        """Raise each pixel of T, Q and U to ``exponent``."""
        pixels = self.to(Basis.STOKES_MAP)
        return pixels.wrap(pixels.array ** float(exponent), self.grid)

    def __neg__(self) -> Self:
        return self.wrap(-self.array, self.grid)

    def __repr__(self) -> str:
        batch_text = f"batch {self.batch_shape}, " if self.batch_shape else ""
        return f"<{type(self).__name__}: {batch_text}{self.grid}>"

    def _repr_html_(self) -> str:
        from fieldlens.plotting.thumbnails import render_thumbnails

        return render_thumbnails(self)

    def plot(self, components: str | None = None, **options: Any) -> "Figure":
        """Plot the field as maps, with one column per component and one row per batch element.

        Args:
            components: The names of the components, such as ``"EB"``. The default is ``self.components``.
            **options: Passed to ``fieldlens.plotting.maps.plot_field``.

        Returns:
            The matplotlib figure.

        Raises:
            InputError: If the field lacks one of ``components``, or its batch is too large for one figure.
        """
        from fieldlens.plotting.maps import plot_field

        return plot_field(self, components, **options)


# Every operation wraps an array, so the slots' descriptors are called directly, bypassing Field.__setattr__.
_set_array = vars(Field)["array"].__set__
_set_grid = vars(Field)["grid"].__set__
_set_basis_cache = vars(Field)["_basis_cache"].__set__


def _initialize_field(field: Field, array: Array, grid: Grid) -> None:
    _set_array(field, freeze_array(array))
    _set_grid(field, grid)
    _set_basis_cache(field, None)
