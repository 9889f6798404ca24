"""Binned auto- and cross-spectra."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fieldlens.errors import InputError
from fieldlens.fields.basis import Basis
from fieldlens.fields.binning import AnnularBins, validate_bin_edges
from fieldlens.fields.field import Field
from fieldlens.fields.grid import Grid


@dataclass(frozen=True, eq=False)
class BinnedSpectrum:
    """Raw C_l in bins, indexed by name as in ``spectrum["EE"]``. An empty bin contains NaN.

    Attributes:
        edges: The bin edges, as wavenumbers. A bin includes its lower edge.
        ell: The mean wavenumber of the modes in each bin.
        modes: The number of real degrees of freedom in each bin.
        values: The spectra by name, of shape ``(*batch_shape, bin_count)``. A scalar field is named ``"T"``.
    """

    edges: np.ndarray
    ell: np.ndarray
    modes: np.ndarray
    values: dict[str, np.ndarray]

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.values:
            raise InputError(f"the spectrum name must be one of {', '.join(self.values)}; got {name!r}")
        return self.values[name]

    @property
    def cl(self) -> np.ndarray:
        """The spectrum ``"TT"``, which is the only spectrum of scalar fields."""
        return self["TT"]

    def __repr__(self) -> str:
        ell_range = f"{self.edges[0]:g} <= l < {self.edges[-1]:g}"
        return f"<BinnedSpectrum: {', '.join(self.values)} in {len(self.ell)} bins, {ell_range}>"


def _resolve_bin_edges(bins: ArrayLike, grid: Grid) -> np.ndarray:
    if isinstance(bins, int | np.integer) and bins > 0:
        return np.linspace(0, grid.nyquist, int(bins) + 1)
    return validate_bin_edges(bins)


def power_spectrum(field: Field, other: Field | None = None, bins: ArrayLike = 20) -> BinnedSpectrum:
    """Compute binned auto- or cross-spectra for every pair of T, E and B components.

    The spectra are raw C_l, without a factor l(l + 1) / 2 pi, and are not corrected for a mask or a beam.

    Args:
        field: The first field, in any basis.
        other: The second field, on the same grid. The default is ``field``. The batch shapes broadcast.
        bins: Increasing bin edges in wavenumber, or the number of equal bins from 0 to ``grid.nyquist``.

    Returns:
        A ``BinnedSpectrum``. ``result["EB"]`` is the spectrum of the E of ``field`` with the B of ``other``,
        and ``result.cl`` is the spectrum of scalar fields. Each is a NumPy array of shape
        ``(*batch_shape, bin_count)``, in the product of the fields' units times steradians, with NaN in
        empty bins. ``result.edges``, ``result.ell`` and ``result.modes`` contain the edges, and each bin's
        mean wavenumber and number of real degrees of freedom.

    Raises:
        InputError: If the grids differ, or ``bins`` is invalid.
    """
    grid = field.grid
    left = field.to(Basis.EB_FOURIER)
    right = left if other is None else other.to(Basis.EB_FOURIER)
    grid.require_same(right.grid, "take the cross-spectrum of fields")
    edges = _resolve_bin_edges(bins, grid)
    annuli = AnnularBins(grid.ell, grid.mode_weights, edges)
    left_modes = grid.device.to_host(left.planes).astype(np.complex128)
    right_modes = grid.device.to_host(right.planes).astype(np.complex128)
    normalization = grid.pixel_area / grid.size
    spectra = {}
    for left_index, left_name in enumerate(left.components):
        for right_index, right_name in enumerate(right.components):
            power = (left_modes[..., left_index, :, :] * right_modes[..., right_index, :, :].conj()).real
            spectra[left_name + right_name] = annuli.mean(power) * normalization
    return BinnedSpectrum(edges=edges, ell=annuli.mean(grid.ell), modes=annuli.modes, values=spectra)


def correlation(field: Field, other: Field, bins: ArrayLike = 20) -> np.ndarray:
    """Compute the binned cross-correlation coefficient of two scalar fields.

    Args:
        field: A spin-0 field, in any basis.
        other: A spin-0 field on the same grid. The batch shapes broadcast.
        bins: Increasing bin edges in wavenumber, or the number of equal bins from 0 to ``grid.nyquist``.

    Returns:
        The cross-spectrum divided by the geometric mean of the auto-spectra, of shape
        ``(*batch_shape, bin_count)``. It is NaN where a bin is empty or has no power.

    Raises:
        InputError: If a spin is not 0, the grids differ, or ``bins`` is invalid.
    """
    if field.spin != 0 or other.spin != 0:
        raise InputError(
            f"correlation requires two scalar fields; got spins {field.spin} and {other.spin}. "
            'Select a component, such as field["B"]'
        )
    field = field.to_fourier()
    other = other.to_fourier()
    auto_product = power_spectrum(field, bins=bins).cl * power_spectrum(other, bins=bins).cl
    return power_spectrum(field, other, bins).cl / np.sqrt(np.where(auto_product > 0, auto_product, np.nan))
