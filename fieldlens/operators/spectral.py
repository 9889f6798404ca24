"""Fourier filters and isotropic covariances, built from functions of the wavenumber."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from fieldlens.backends import Array
from fieldlens.errors import InputError
from fieldlens.expressions import Latex, Operand, apply_rule, format_latex_name
from fieldlens.fields import Grid, Space, Spin, convert_quantity
from fieldlens.fields.grid import symmetrize_modes
from fieldlens.operators.base import Operator
from fieldlens.operators.composite import Scaled
from fieldlens.operators.diagonal import Diagonal
from fieldlens.operators.diagonal_entries import DiagonalEntries, DiagonalLayout, Exponential, StackComponents
from fieldlens.operators.te_rotation import DecorrelationTangent, TERotation

# A function of an array of wavenumbers, an array of shape ``grid.fourier_shape``, or a constant.
type ModeValues = Callable[[np.ndarray], Any] | np.ndarray | float

# The units accepted for a quantity. Every other function of the wavenumber is dimensionless.
_SPECTRUM_UNITS = dict.fromkeys(("TT", "TE", "EE", "BB"), ("uK2", "uK2 sr"))
_SPIN_BY_COMPONENT_COUNT: dict[int, Spin] = {1: 0, 2: 2, 3: (0, 2)}


def _evaluate_on_modes(values: ModeValues, grid: Grid, name: str) -> np.ndarray:
    """Return a validated float64 array of shape ``grid.fourier_shape``. ``name`` is used in errors."""
    # A power law is infinite at l = 0. The check below reports that more clearly than NumPy's warning.
    with np.errstate(all="ignore"):
        evaluated = values(grid.ell) if callable(values) else values
    array = np.asarray(convert_quantity(evaluated, name, *_SPECTRUM_UNITS.get(name, ())))
    if np.iscomplexobj(array) and array.imag.any():
        raise InputError(
            f"{name} must be real, but has a nonzero imaginary part. "
            "To multiply the modes by complex numbers, use Diagonal(Fourier(array, grid))"
        )
    array = np.asarray(array.real, np.float64)
    if array.shape not in ((), grid.fourier_shape):
        raise InputError(
            f"{name} must be a function of l, a number, or an array of the grid's Fourier shape "
            f"{grid.fourier_shape}; got shape {array.shape}"
        )
    array = np.broadcast_to(array, grid.fourier_shape).copy()
    if not np.isfinite(array).all():
        raise InputError(f"{name} is not finite at l = {grid.ell[~np.isfinite(array)].min():g}")
    symmetrize_modes(array, grid)  # equal entries for a mode and its conjugate keep maps real
    return array


def _build_plane_entries(values: ModeValues | Operator, grid: Grid, name: str) -> Operand:
    """Return single-plane Fourier ``DiagonalEntries``, or an expression for them."""
    layout = DiagonalLayout(grid, grid.harmonic_basis, None)
    if isinstance(values, Scaled):
        return values.factor * _build_plane_entries(values.inner, grid, name)
    if not isinstance(values, Operator):
        plane = _evaluate_on_modes(values, grid, name)
        return DiagonalEntries(grid.device.asarray(plane[None], np.float64), layout)
    if not (isinstance(values, Diagonal) and values.spin is None and layout.find_common(values.layout)):
        raise InputError(
            f"if {name} is an operator, it must be built from fourier_filter and bands on {grid}; "
            f"got {values!r}"
        )
    return values.entries


def _stack_planes(planes: Iterable[Operand], grid: Grid, spin: Spin, name: str) -> Diagonal:
    """Build a Fourier diagonal from the single-plane entries of each component."""
    layout = DiagonalLayout(grid, grid.harmonic_basis, spin)
    return Diagonal.from_entries(apply_rule(StackComponents(layout), *planes), layout).named(name)


def fourier_filter(grid: Grid, response: ModeValues, name: str = "F") -> Diagonal:
    """Build the operator that multiplies each Fourier mode by a real number, such as a beam or Fourier mask.

    Args:
        grid: The grid of the fields.
        response: The dimensionless factor of each mode: a function that is called with the wavenumbers
            ``grid.ell``, an array of shape ``grid.fourier_shape``, or a number.
        name: The LaTeX label, as for ``Operator.named``.

    Returns:
        A Fourier ``Diagonal`` that applies the same response to every component of a field of any spin.

    Raises:
        InputError: If the response is complex, is not finite, or has the wrong shape.
    """
    entries = _build_plane_entries(response, grid, "response")
    return Diagonal.from_entries(entries, label=format_latex_name(name))


def build_component_filter(space: Space, responses: Iterable[ModeValues], name: str = "F") -> Diagonal:
    """Build a Fourier filter with a separate response for each of the T, E and B components of ``space``."""
    planes = [_build_plane_entries(response, space.grid, "response") for response in responses]
    return _stack_planes(planes, space.grid, space.spin, name)


def exponentiate_filter(exponent: Operator) -> Diagonal:
    """Take the exponential of each entry of a Fourier filter, which may be symbolic."""
    grid = exponent.resolve_input_space().grid
    entries = apply_rule(Exponential(), _build_plane_entries(exponent, grid, "exponent"))
    label = Latex(rf"\exp\left({exponent.to_latex()}\right)")
    return Diagonal.from_entries(entries, DiagonalLayout(grid, grid.harmonic_basis, None), label)


def _reject_invalid_modes(is_invalid: Array, grid: Grid, message: str) -> None:
    """Raise ``InputError`` with ``message`` and the lowest wavenumber at which ``is_invalid`` is true."""
    if is_invalid.any():
        is_invalid_mode = grid.device.to_host(is_invalid).reshape(-1, *grid.fourier_shape).any(axis=0)
        raise InputError(f"{message} at l = {grid.ell[is_invalid_mode].min():g}")


def covariance(grid: Grid, name: str = "C", **spectra: ModeValues | Operator) -> Operator:
    """Build the covariance of an isotropic Gaussian field from its power spectra.

    Args:
        grid: The grid of the field.
        name: The LaTeX label, as for ``Operator.named``.
        **spectra: Raw spectra C_l, in uK^2 sr for the CMB. The keywords determine the spin: ``PP`` or
            ``TT`` alone gives spin 0; ``EE`` and ``BB`` give spin 2, where an omitted one is zero; ``TT``
            with either of those, and optionally ``TE``, gives spin ``(0, 2)``. Each spectrum is a function
            that is called with the wavenumbers ``grid.ell``, an array of shape ``grid.fourier_shape``, a
            number, or a filter that may contain parameters, such as
            ``bands(grid, edges, A) @ fourier_filter(grid, spectrum)``.

    Returns:
        The covariance of the pixels: a Fourier ``Diagonal`` with entries ``C_l / grid.pixel_area``. With
        ``TE`` it is a product R D R†, where R rotates T into E for each mode and D is diagonal.

    Raises:
        InputError: If the keywords are not a supported combination, a spectrum is not finite, an
            auto-spectrum is negative, or TE^2 exceeds TT times EE.
    """
    keywords = set(spectra)
    if not keywords or not (keywords <= {"TT", "TE", "EE", "BB"} or keywords == {"PP"}):
        raise InputError(
            f"covariance requires PP alone, or any of TT, TE, EE and BB; got {', '.join(spectra) or 'none'}"
        )
    if "TE" in keywords and not {"TT", "EE"} <= keywords:
        raise InputError(f"a covariance with TE also requires TT and EE; got {', '.join(spectra)}")

    def build_variances(key: str) -> Operand:
        return _build_plane_entries(spectra.get(key, 0.0), grid, key) * (1 / grid.spectrum_normalization)

    auto_keys: list[str] = [key for key in ("PP", "TT") if key in keywords]
    if keywords & {"EE", "BB"}:
        auto_keys += ["EE", "BB"]
    variances = {key: build_variances(key) for key in auto_keys}
    for key, entries in variances.items():
        if isinstance(entries, DiagonalEntries):
            _reject_invalid_modes(entries.array < 0, grid, f"{key} is negative")
    if "TE" in keywords:
        return _build_correlated_covariance(variances, build_variances("TE"), grid).named(name)
    return _stack_planes(variances.values(), grid, _SPIN_BY_COMPONENT_COUNT[len(variances)], name)


def _build_correlated_covariance(variances: Mapping[str, Operand], te: Operand, grid: Grid) -> Operator:
    """Diagonalize the TE block as R D R†, which has closed forms even if the covariance is singular.

    R is the smallest rotation that does so, so the entries of D stay close to TT and EE.
    """
    tt = variances["TT"]
    ee = variances["EE"]
    tangent = apply_rule(DecorrelationTangent(), tt + -1.0 * ee, te)
    eigenvalues = [tt + te * tangent, ee + -1.0 * te * tangent]
    if isinstance(tangent, DiagonalEntries):
        is_indefinite = te.array**2 > tt.array * ee.array * (1 + 1e-9)
        _reject_invalid_modes(is_indefinite, grid, "|TE| exceeds sqrt(TT * EE)")
        eigenvalues = [entries.with_array(np.maximum(entries.array, 0)) for entries in eigenvalues]
    rotation = TERotation(tangent, grid)
    return rotation @ _stack_planes([*eigenvalues, variances["BB"]], grid, (0, 2), "D") @ rotation.H
