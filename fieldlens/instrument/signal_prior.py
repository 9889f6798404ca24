"""The Gaussian priors of the unlensed CMB, the lensing potential and a foreground."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from fieldlens.errors import InputError
from fieldlens.expressions import Expression
from fieldlens.fields import Space, to_wavenumber
from fieldlens.instrument.parameters import is_active
from fieldlens.instrument.spectrum_algebra import ArrayAlgebra, FilterAlgebra, SpectrumAlgebra
from fieldlens.operators import Operator, covariance
from fieldlens.operators.fourier_approximation import compute_fourier_entries
from fieldlens.theory import Spectra, fiducial_spectra
from fieldlens.theory.fiducial import load_tensor_spectra
from fieldlens.theory.spectrum_derivatives import COSMOLOGICAL_PARAMETERS, interpolate_derivative

SPECTRA_BY_SPIN = {0: ("TT",), 2: ("EE", "BB"), (0, 2): ("TT", "TE", "EE", "BB")}
_MIN_WINDOW_BIN_WIDTH = 20


@dataclass(frozen=True)
class SignalPrior:
    """The spectra and covariances of the unlensed CMB and the potential, as functions of the parameters.

    Cosmological parameters change the fiducial spectra, r adds tensor modes, and amplitudes then scale bands.

    Attributes:
        space: The space of the unlensed CMB.
        spectra: The fiducial unlensed spectra.
        a_phi_window: The multipoles between which A_phi scales the potential's spectrum.
        bandpowers: The band edges of each spectrum that has bandpowers.
        has_polarization_mean: Whether Q and U have a nonzero mean over the grid, as T always has.
    """

    space: Space
    spectra: Spectra
    a_phi_window: tuple[float, float]
    bandpowers: Mapping[str, np.ndarray]
    has_polarization_mean: bool = False

    @property
    def spectrum_names(self) -> tuple[str, ...]:
        """The CMB spectra of ``space``, and PP."""
        return *SPECTRA_BY_SPIN[self.space.spin], "PP"

    def build_covariances(self, parameters: Mapping[str, Any]) -> tuple[Operator, Operator]:
        """Return the covariances of the unlensed CMB and of the potential (Eqs. 5 and 6)."""
        grid = self.space.grid
        algebra = FilterAlgebra(grid)
        spectra = {name: self._build_spectrum(algebra, name, parameters) for name in self.spectrum_names}
        C_phi = covariance(grid, "C_phi", PP=spectra.pop("PP"))
        C_f = parameters["A_f"] * covariance(grid, "C_f", **spectra)
        return C_f, C_phi

    def compute_spectrum(self, name: str, parameters: Mapping[str, Any], ell_max: int) -> np.ndarray:
        """Return the raw C_l for l = 0 to ``ell_max``, without A_f. Bandpowers that are None are skipped."""
        return self._build_spectrum(ArrayAlgebra(ell_max), name, parameters)

    def _build_spectrum(self, algebra: SpectrumAlgebra[Any], name: str, parameters: Mapping[str, Any]) -> Any:
        spectrum = self._build_scalar_spectrum(algebra, name, parameters)
        if name != "PP" and is_active(parameters["r"]):
            spectrum = spectrum + parameters["r"] * algebra.evaluate(load_tensor_spectra()[name], f"T^{name}")
        if name in self.bandpowers and parameters[f"A_{name}"] is not None:
            amplitudes = algebra.expand_bands(self.bandpowers[name], parameters[f"A_{name}"])
            spectrum = algebra.multiply(amplitudes, spectrum)
        if name == "PP":
            excess = (parameters["A_phi"] - 1) * algebra.evaluate(self.is_in_a_phi_window, "V")
            spectrum = spectrum + algebra.multiply(excess, spectrum)
        if f"window_{name}" in parameters:
            excess = algebra.expand_bands(self.get_window_edges(name), parameters[f"window_{name}"]) - 1
            scale = algebra.evaluate(partial(self.compute_window_scale, name), "S")
            spectrum = spectrum + algebra.multiply(excess, scale)
        return spectrum

    def _build_scalar_spectrum(
        self, algebra: SpectrumAlgebra[Any], name: str, parameters: Mapping[str, Any]
    ) -> Any:
        """Return the spectrum without tensor modes, to first order in the cosmological parameters."""
        offsets = {
            parameter_name: parameters[parameter_name] - fiducial
            for parameter_name, (fiducial, _) in COSMOLOGICAL_PARAMETERS.items()
            if isinstance(parameters[parameter_name], Expression) or parameters[parameter_name] != fiducial
        }
        build_fiducial = partial(self._build_fiducial_spectrum, algebra)
        if not offsets or name == "BB":
            return build_fiducial(name)
        if self.spectra.source != fiducial_spectra().source:
            raise InputError(
                f"{next(iter(offsets))} varies the Planck 2018 spectra, but {self.spectra.source} may "
                "describe another cosmology: omit the table of spectra"
            )
        change = sum(
            offset * algebra.evaluate(partial(interpolate_derivative, name, key), f"D_{key}")
            for key, offset in offsets.items()
        )
        if name != "TE":
            return algebra.multiply(algebra.exp(change), build_fiducial(name))
        # The linearized quantity of TE is the correlation coefficient TE / sqrt(TT EE).
        fiducial_scale = algebra.sqrt(algebra.multiply(build_fiducial("TT"), build_fiducial("EE")))
        tt = self._build_scalar_spectrum(algebra, "TT", parameters)
        ee = self._build_scalar_spectrum(algebra, "EE", parameters)
        scale = algebra.sqrt(algebra.multiply(tt, ee))
        correlation = algebra.multiply(build_fiducial("TE"), algebra.pinv(fiducial_scale)) + change
        return algebra.multiply(correlation, scale)

    def _build_fiducial_spectrum(self, algebra: SpectrumAlgebra[Any], name: str) -> Any:
        """Return the tabulated spectrum, with the power of modes larger than the patch in the monopole.

        Those modes contribute a mean to the patch, which a mask scatters into the analysed band.
        """
        mean_power = 0.0
        if name == "TT":
            mean_power = algebra.compute_mean_power(self.spectra["TT"])
        elif name in ("EE", "BB") and self.has_polarization_mean:
            mean_power = algebra.compute_mean_power(self.spectra["EE"]) / 2  # shared by Q and U
        spectrum = self.spectra[name]
        return algebra.evaluate(lambda ell: spectrum(ell) + mean_power * (ell < 1e-3), f"C^{name}")

    def require_measurable_bandpowers(self, values: Mapping[str, Any], sample: Collection[str]) -> None:
        """Reject a sampled bandpower whose band contains no mode with nonzero power at ``values``."""
        grid = self.space.grid
        for name, edges in self.bandpowers.items():
            if f"A_{name}" not in sample:
                continue
            spectrum = self._build_spectrum(FilterAlgebra(grid), name, {**values, f"A_{name}": None})
            (power,) = compute_fourier_entries(spectrum, Space(grid)).values()
            has_power = power > 0
            mode_counts, _ = np.histogram(grid.ell[has_power], to_wavenumber(edges))
            if mode_counts.all():
                continue
            band = np.argmin(mode_counts)
            lacks_tensors = name == "BB" and not has_power[grid.ell > 0].any()
            advice = "set r in the values" if lacks_tensors else "widen or remove that band"
            raise InputError(
                f"no mode has {name} power from l = {edges[band]:g} to {edges[band + 1]:g}: {advice}"
            )

    def is_in_a_phi_window(self, ell: np.ndarray) -> np.ndarray:
        """Return whether A_phi scales each multipole of ``ell``."""
        return (ell > self.a_phi_window[0]) & (ell < self.a_phi_window[1])

    def get_window_edges(self, name: str) -> np.ndarray:
        """Return the edges of the window function's bins, which cover the grid and subdivide the bands."""
        ell = self.space.grid.ell
        bin_width = max(_MIN_WINDOW_BIN_WIDTH, int(max(ell[1, 0], ell[0, 1])))
        return np.union1d(np.arange(2, ell.max() + bin_width, bin_width), self.bandpowers.get(name, []))

    def compute_window_scale(self, name: str, ell: np.ndarray) -> np.ndarray:
        """Return the derivative of C_l with respect to a window parameter. Unlike TE, it has no zeros."""
        if name == "BB":
            return self.spectra[name](ell) + load_tensor_spectra()[name](ell)
        first_auto, second_auto = (self.spectra[2 * component](ell) for component in name)
        return np.sqrt(first_auto * second_auto)


def build_foreground_covariance(spectra: Spectra, space: Space) -> Operator:
    """Return the covariance of a Gaussian foreground on ``space``. Absent spectra are zero."""
    names = SPECTRA_BY_SPIN[space.spin]
    nonzero = {
        name: spectra[name](space.grid.multipole)
        for name in names
        if name in spectra and spectra[name].values.any()
    }
    if not nonzero:
        raise InputError(f"the foreground of {spectra.source} has none of the spectra {', '.join(names)}")
    zeros = {name: 0.0 for name in names if name != "TE"}
    return covariance(space.grid, "C_g", **zeros | nonzero)
