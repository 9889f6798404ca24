"""The Fourier filters of an instrument: the beam, the pixel window and the transfer function (Eq. 12)."""

from typing import Any

import numpy as np

from fieldlens.errors import InputError
from fieldlens.fields import Basis, Field, Grid, Map, convert_quantity, power_spectrum, stack
from fieldlens.fields.grid import ARCMIN
from fieldlens.fields.spectra import BinnedSpectrum
from fieldlens.instrument.parameters import VectorParameter, is_active
from fieldlens.instrument.polarization_angle import observation_rotation
from fieldlens.operators import Diagonal, Operator, fourier_filter
from fieldlens.operators.diagonal_entries import DiagonalEntries, DiagonalLayout
from fieldlens.theory import Beam, Response

# The fraction of the band that an error mode must cover. A covariance's last bin is centred lower.
_MIN_ERROR_MODE_COVERAGE = 0.95


def build_beam_operator(grid: Grid, beam: Beam, beta: VectorParameter, ell_max: float) -> Operator:
    """Return B_0 + sum beta_i B_i (Eq. 11), for data that are analysed up to ``ell_max``."""
    operator: Operator = fourier_filter(grid, beam(grid.multipole), "B")
    if not is_active(beta):
        return operator
    for index, mode in enumerate(beam.error_modes):
        if mode.ell_max < _MIN_ERROR_MODE_COVERAGE * ell_max:
            raise InputError(
                f"the beam's errors end at l = {mode.ell_max:g}, inside the band up to ell_max = {ell_max:g}"
            )
        amplitude: Any = beta[index]
        operator = operator + amplitude * fourier_filter(grid, mode(grid.multipole), f"B_{index + 1}")
    return operator


def response_filter(grid: Grid, response: Response, name: str = "T") -> Operator:
    """Build the operator that multiplies each Fourier mode by a response.

    Args:
        grid: The grid of the operator, onto which ``response`` is interpolated.
        response: One plane for all components, or separate planes for Q and U.
        name: The operator's symbol in LaTeX.

    Returns:
        A Fourier-diagonal operator. With separate planes it acts on Q and U only.
    """
    filters = [fourier_filter(grid, plane, name) for plane in response.interpolate_to_grid(grid)]
    if len(filters) == 1:
        return filters[0]
    planes = np.concatenate([plane_filter.entries.array for plane_filter in filters])
    layout = DiagonalLayout(grid, Basis.STOKES_FOURIER, 2)
    return Diagonal.from_entries(DiagonalEntries(planes, layout)).named(name)


def pixel_window(grid: Grid, pixel_arcmin: float | tuple[float, float]) -> Operator:
    """Build the filter that results from averaging the sky over rectangular pixels.

    Args:
        grid: The grid of the operator.
        pixel_arcmin: The side of the averaged pixels in arcmin, or ``(dy, dx)``. They need not be the grid's.

    Returns:
        A Fourier-diagonal operator on fields of any spin, whose entries are products of two sinc functions.
    """
    pixel_arcmin = convert_quantity(pixel_arcmin, "pixel_arcmin", "arcmin")
    height, width = ARCMIN * np.broadcast_to(pixel_arcmin, 2) / (2 * np.pi)
    return fourier_filter(grid, np.sinc(grid.ly * height) * np.sinc(grid.lx * width), "P")


def _prepare_simulation_pairs(observed: Field, projected: Field, mask: Map) -> list[tuple[Field, Field]]:
    """Validate both stacks, and return their pairs with Q and U along the array's axes."""
    if observed.spin != 2 or projected.spin != 2 or len(observed.batch_shape) != 1:
        raise InputError(
            "simulations of the transfer function must be two stacks of Q and U maps; "
            f"got {observed!r} and {projected!r}"
        )
    if observed.batch_shape != projected.batch_shape:
        raise InputError(
            "observed and projected simulations must come in pairs; "
            f"got the batch shapes {observed.batch_shape} and {projected.batch_shape}"
        )
    mask.grid.require_same(observed.grid, "use a mask and simulations")
    mask.grid.require_same(projected.grid, "use a mask and simulations")
    inverse_rotation = observation_rotation(mask.grid).H
    is_unmasked = mask.array > 0

    def rotate_to_array_axes(maps: Field) -> Field:
        maps = maps.to(Basis.STOKES_MAP)
        is_finite = np.isfinite(maps.array)
        if invalid_count := int(np.count_nonzero(~is_finite[:, is_unmasked])):
            raise InputError(
                f"a simulation is NaN or infinite where the mask is not zero, in {invalid_count} values"
            )
        return inverse_rotation @ maps.wrap(np.where(is_finite, maps.array, 0), mask.grid)

    return [
        (rotate_to_array_axes(output_maps), rotate_to_array_axes(input_maps))
        for output_maps, input_maps in zip(observed, projected, strict=True)
    ]


def estimate_transfer(observed: Field, projected: Field, mask: Map) -> Response:
    """Estimate the transfer functions of Q and U from simulations of the map-maker.

    The estimate is the least-squares ratio of the masked modes. It has the expectation of Eq. 12, the mean of
    the ratios, without the outliers that input modes near zero cause.

    Args:
        observed: A stack of noise-free mock observations, of shape ``(count, 2, ny, nx)``.
        projected: The same signals with the same beam, projected directly onto the pixels, in the same units.
        mask: The pixel mask.

    Returns:
        A ``Response`` on the mask's grid, which is 0 for modes without input power.

    Raises:
        InputError: If the stacks do not match each other or the mask, or an unmasked pixel is not finite.
    """

    def compute_masked_modes(maps: Field) -> np.ndarray:
        return (mask * maps).to(Basis.STOKES_FOURIER).array.astype(complex)

    cross_power: Any = 0.0
    input_power: Any = 0.0
    for output_maps, input_maps in _prepare_simulation_pairs(observed, projected, mask):
        input_modes = compute_masked_modes(input_maps)
        cross_power = cross_power + (compute_masked_modes(output_maps) * input_modes.conj()).real
        input_power = input_power + abs(input_modes) ** 2
    return Response(cross_power / np.where(input_power, input_power, np.inf), mask.grid)


def transfer_residuals(
    transfer: Response, observed: Field, projected: Field, mask: Map, fourier_mask: Operator, bins: int = 30
) -> tuple[BinnedSpectrum, BinnedSpectrum]:
    """Measure the error of a transfer function on held-out simulations.

    Args:
        transfer: The transfer function to test.
        observed, projected: Stacks as for ``estimate_transfer``, which the estimate did not use.
        mask: The pixel mask.
        fourier_mask: The operator M_f.
        bins: The number of multipole bins.

    Returns:
        The masked spectra of ``observed`` minus the filtered ``projected``, and of ``observed``. Both are in
        the square of the maps' unit, with a batch element for each pair.

    Raises:
        InputError: As for ``estimate_transfer``.
    """
    transfer_filter = response_filter(mask.grid, transfer)
    masks = fourier_mask @ Diagonal(mask)
    pairs = _prepare_simulation_pairs(observed, projected, mask)
    residuals = stack(
        [masks @ (output_maps - transfer_filter @ input_maps) for output_maps, input_maps in pairs]
    )
    signals = stack([masks @ output_maps for output_maps, _ in pairs])
    return power_spectrum(residuals, bins=bins), power_spectrum(signals, bins=bins)
