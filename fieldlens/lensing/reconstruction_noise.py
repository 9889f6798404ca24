"""The reconstruction noise N0 of the quadratic estimator, and its reduction by iterative delensing."""

from typing import Any, NamedTuple

import numpy as np

from fieldlens.fields import Space
from fieldlens.fields.grid import symmetrize_modes
from fieldlens.lensing.mode_coupling import (
    ESTIMATOR_PAIRS,
    SYMMETRIC_AXIS_PAIRS,
    FourierConvolver,
    TEBMatrix,
    build_estimator_terms,
)
from fieldlens.operators import Diagonal, Operator
from fieldlens.operators.diagonal_entries import DiagonalEntries, DiagonalLayout
from fieldlens.operators.fourier_approximation import compute_fourier_entries


def compute_lensing_power(
    convolver: FourierConvolver, cmb_power: TEBMatrix, phi_power: np.ndarray
) -> TEBMatrix:
    """Compute the TT, EE and BB power that lensing scatters into each mode, to first order in C_phi."""
    k = convolver.wave_vector
    deflection_terms = []
    for i, j, multiplicity in SYMMETRIC_AXIS_PAIRS:
        k_product = k[i] * k[j]
        deflection_terms.append(
            (k_product, convolver.compute_correlation(multiplicity * k_product * phi_power))
        )
    correlations: list[Any] = [
        sum(
            deflection_correlation * convolver.compute_correlation(k_product * component)
            for k_product, deflection_correlation in deflection_terms
        )
        for component in convolver.iter_stokes_components(cmb_power)
    ]
    powers = {}
    if "TT" in cmb_power:
        powers["TT"] = convolver.compute_spectrum(correlations[0])
    if "EE" in cmb_power:
        powers["BB"] = convolver.compute_b_power(correlations[-3:])
        powers["EE"] = np.sqrt(2) * convolver.compute_spectrum(correlations[-3]) - powers["BB"]
    return powers


def _compute_lensing_b_power(
    convolver: FourierConvolver, cmb_power: TEBMatrix, phi_power: np.ndarray
) -> np.ndarray:
    polarization_power = {key: power for key, power in cmb_power.items() if key != "TT"}
    return compute_lensing_power(convolver, polarization_power, phi_power)["BB"]


def _compute_fisher_information(
    convolver: FourierConvolver, cmb_power: TEBMatrix, lensing_b_power: np.ndarray, inverse_noise: TEBMatrix
) -> np.ndarray:
    """Compute 1 / N0 of the minimum-variance estimator, with ``lensing_b_power`` added to the BB variance."""
    inverse_total_power = {}
    for key, precision in inverse_noise.items():
        signal_power = cmb_power[key] + lensing_b_power if key == "BB" else cmb_power[key]
        inverse_total_power[key] = precision / (1 + precision * signal_power)
    terms = build_estimator_terms(ESTIMATOR_PAIRS, cmb_power)
    fisher, _ = convolver.compute_estimator_covariance(terms, inverse_total_power, terms)
    symmetrize_modes(fisher, convolver.grid)  # the two signs of a Nyquist mode share one entry
    return np.maximum(fisher, 0)


def _compute_wiener_filtered_power(power: np.ndarray, inverse_noise: np.ndarray) -> np.ndarray:
    return power - power / (1 + power * inverse_noise)


class IteratedNoise(NamedTuple):
    """Host arrays over the Fourier modes, normalized like covariance operators: C_l / pixel area.

    Attributes:
        inverse_n0: The inverse reconstruction noise of the potential.
        residual_b_power: The lensing B-mode power that remains after delensing.
    """

    inverse_n0: np.ndarray
    residual_b_power: np.ndarray


def compute_iterated_noise(
    cmb_covariance: Operator,
    phi_covariance: Operator,
    data_precision: Operator,
    space: Space,
    iteration_count: int = 8,
) -> IteratedNoise:
    """Alternate between reconstructing the potential and delensing the B modes (Smith et al. 2012).

    Args:
        cmb_covariance: The covariance of the unlensed CMB.
        phi_covariance: The covariance of the potential, whose lensing B modes add to the noise.
        data_precision: The inverse noise covariance of the CMB modes, including the beam.
        space: The space of the CMB field. Without polarization there is a single iteration.
        iteration_count: The number of reconstructions. 1 gives the quadratic estimator.
    """
    convolver = FourierConvolver(space.grid)
    phi_power = compute_fourier_entries(phi_covariance, Space(space.grid))["TT"]
    cmb_power = compute_fourier_entries(cmb_covariance, space)
    inverse_noise = compute_fourier_entries(data_precision, space)
    if space.spin == 0:
        no_b_power = np.zeros_like(phi_power)
        inverse_n0 = _compute_fisher_information(convolver, cmb_power, no_b_power, inverse_noise)
        return IteratedNoise(inverse_n0, no_b_power)

    lensing_b_power = np.maximum(_compute_lensing_b_power(convolver, cmb_power, phi_power), 0)
    residual_b_power = lensing_b_power
    inverse_n0 = _compute_fisher_information(convolver, cmb_power, residual_b_power, inverse_noise)
    for _ in range(iteration_count - 1):
        filtered_e_power = _compute_wiener_filtered_power(cmb_power["EE"], inverse_noise["EE"])
        filtered_phi_power = _compute_wiener_filtered_power(phi_power, inverse_n0)
        template_power = _compute_lensing_b_power(convolver, {"EE": filtered_e_power}, filtered_phi_power)
        residual_b_power = np.maximum(lensing_b_power - template_power, 0)
        inverse_n0 = _compute_fisher_information(convolver, cmb_power, residual_b_power, inverse_noise)
    return IteratedNoise(inverse_n0, residual_b_power)


def compute_inverse_n0(
    cmb_covariance: Operator, phi_covariance: Operator, data_precision: Operator, space: Space
) -> Diagonal:
    """Compute 1 / N0 of the minimum-variance quadratic estimator, as a precision operator on the potential.

    The arguments are as for ``compute_iterated_noise``.
    """
    noise = compute_iterated_noise(cmb_covariance, phi_covariance, data_precision, space, iteration_count=1)
    grid = space.grid
    array = grid.device.asarray(noise.inverse_n0[..., None, :, :], np.float64)
    return Diagonal.from_entries(DiagonalEntries(array, DiagonalLayout(grid, grid.harmonic_basis, 0)))
