"""Gaussian power with the spectra of lensing, but without its non-Gaussianity (Eqs. 41 to 44)."""

import numpy as np

from fieldlens.errors import InputError
from fieldlens.expressions import Expression
from fieldlens.fields import Grid, Space
from fieldlens.model import Uniform
from fieldlens.operators import Operator, Pencil
from fieldlens.operators.spectral import build_component_filter
from fieldlens.theory import Spectra, lensed_spectra

FORMS = ("safe", "paper")
_MAX_AMPLITUDE = 2.0
# Solves slow down as a covariance approaches singularity, so the prior covers this fraction of the range.
_PRIOR_RANGE_FRACTION = 0.97


def _build_power_operator(grid: Grid, ee: np.ndarray, bb: np.ndarray | float) -> Operator:
    """Return the covariance of raw EE and BB spectra, which unlike in ``covariance`` may be negative."""
    variances = [ee / grid.spectrum_normalization, bb / grid.spectrum_normalization]
    return build_component_filter(Space(grid, 2), variances, "C_len")


class LensingLikePower:
    """Adds delta_A_L times the difference of the lensed and unlensed spectra to a model's covariances.

    Args:
        space: The space of the data, of spin 2.
        spectra: The unlensed spectra.
        ell_max: The highest multipole of the data.
        noise: The noise covariance Cn of the data.
        instrument: The operator from the CMB on the data's grid to the data, without lensing.
        form: ``"paper"`` adds all of the power to the noise (Eq. 41). Its EE part has both signs and exceeds
            the noise, which confines delta_A_L to a narrow range, so ``"safe"`` adds that part to the
            covariance of the unlensed CMB.
        sky_grid: The grid of the unlensed CMB. By default it is the grid of the data.

    Attributes:
        prior: A uniform prior over the values of delta_A_L for which every covariance is positive.

    Raises:
        InputError: If ``form`` is unknown, or the lensed spectra end below ``ell_max``.
    """

    def __init__(
        self,
        space: Space,
        spectra: Spectra,
        ell_max: float,
        noise: Operator,
        instrument: Operator,
        form: str = "safe",
        sky_grid: Grid | None = None,
    ) -> None:
        if form not in FORMS:
            raise InputError(
                f"the form of the lensing-like power must be one of {', '.join(FORMS)}; got {form!r}"
            )
        lensed = lensed_spectra(spectra)
        last_ell = min(lensed["EE"].ell_max, lensed["BB"].ell_max)
        if last_ell < ell_max:
            raise InputError(
                f"the lensed spectra must reach ell_max={ell_max:g}; they end at l = {last_ell:g}"
            )
        sky_grid = sky_grid or space.grid

        def compute_lensing_power(name: str, grid: Grid) -> np.ndarray:
            ell = grid.multipole
            return (lensed[name](ell) - spectra[name](ell)) * (ell < ell_max)

        self._signal_term: Operator | None = None
        if form == "safe":
            unlensed_ee = spectra["EE"](sky_grid.multipole)
            signal_ee = compute_lensing_power("EE", sky_grid) * (unlensed_ee > 0)
            self._signal_term = _build_power_operator(sky_grid, signal_ee, 0.0)
            relative_changes = signal_ee / np.where(unlensed_ee > 0, unlensed_ee, 1)
            noise_ee = np.zeros(space.grid.fourier_shape)
        else:
            relative_changes = np.zeros(1)
            noise_ee = compute_lensing_power("EE", space.grid)
        noise_term = _build_power_operator(space.grid, noise_ee, compute_lensing_power("BB", space.grid))
        self._noise_pencil = Pencil(noise, instrument @ noise_term @ instrument.H, space)

        noise_low, noise_high = self._noise_pencil.bounds
        signal_low = -1 / max(relative_changes.max() / _PRIOR_RANGE_FRACTION, 1 / _MAX_AMPLITUDE)
        signal_high = 1 / max(-relative_changes.min() / _PRIOR_RANGE_FRACTION, 1 / _MAX_AMPLITUDE)
        self.prior = Uniform(
            max(_PRIOR_RANGE_FRACTION * noise_low, signal_low),
            min(_PRIOR_RANGE_FRACTION * noise_high, signal_high),
        )

    def build_covariances(self, C_f: Operator, delta_A_L: float | Expression) -> tuple[Operator, Operator]:
        """Build the covariances that include the lensing-like power.

        Args:
            C_f: The covariance of the unlensed CMB without that power.
            delta_A_L: The amplitude, as a number or a ``Parameter``.

        Returns:
            The covariances of the unlensed CMB and of the noise, in uK^2.
        """
        if self._signal_term is not None:
            C_f = C_f + delta_A_L * self._signal_term
        return C_f, self._noise_pencil.at(delta_A_L)
