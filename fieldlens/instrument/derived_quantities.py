"""The maps and statistics that are derived from each posterior draw of a survey."""

from collections.abc import Mapping
from typing import Any

from fieldlens.fields import Basis, Field, Grid, dot
from fieldlens.instrument.oversampling import resample_to_grid
from fieldlens.instrument.signal_prior import SignalPrior
from fieldlens.lensing import LenseFlow, kappa
from fieldlens.operators import covariance

_LENSING_TOLERANCE = 1e-3


class DerivedQuantities:
    """Computes ``Survey.products``.

    Attributes:
        window_mode_count: The number of real degrees of freedom of the potential that A_phi scales.
    """

    def __init__(self, prior: SignalPrior, data_grid: Grid) -> None:
        self._data_grid = data_grid
        sky_grid = prior.space.grid
        multipole = sky_grid.multipole
        window_spectrum = prior.is_in_a_phi_window(multipole) * prior.spectra["PP"](multipole)
        self._window_precision = covariance(sky_grid, PP=window_spectrum).pinv
        self.window_mode_count = int(sky_grid.mode_weights[window_spectrum > 0].sum())

    def _to_data_modes(self, field: Field) -> Field:
        return resample_to_grid(field, self._data_grid).to(Basis.EB_FOURIER)

    def compute_from_draw(self, draw: Mapping[str, Any]) -> dict[str, Any]:
        """Return the derived maps, and then the derived numbers, by name."""
        phi = draw["phi"]
        statistics = {"phi_power": dot(phi, self._window_precision @ phi) / self.window_mode_count}
        if "delta_A_L" in draw and "A_phi" in draw:
            statistics["A_L"] = draw["A_phi"] + draw["delta_A_L"]
        lensed = self._to_data_modes(LenseFlow(phi, _LENSING_TOLERANCE) @ draw["f"])
        unlensed = self._to_data_modes(draw["f"])
        potential = self._to_data_modes(phi)
        maps = {"phi": potential, "kappa": kappa(potential)}
        maps |= {name: unlensed[name] for name in unlensed.components}
        maps |= {f"lensed_{name}": lensed[name] for name in unlensed.components}
        return maps | statistics
