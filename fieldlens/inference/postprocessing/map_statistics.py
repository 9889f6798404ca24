"""The statistics of each draw by which the convergence of the maps is assessed."""

from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from fieldlens.backends import Array
from fieldlens.fields import Field, Geometry
from fieldlens.inference.linear.lensing_graph import find_lensing
from fieldlens.inference.postprocessing.diagnostics import split_into_scalars
from fieldlens.model import Posterior

_MODE_COUNT = 12
# The potential is measured above its noise below about this multipole, and those modes mix most slowly.
_LARGE_SCALE_ELL = 250


def list_monitored_fields(posterior: Posterior) -> list[str]:
    """Return the name of the lensing potential or, if there is not exactly one, of every latent field."""
    lensing = find_lensing(posterior)
    return [lensing.potential] if lensing else list(posterior.latents)


@lru_cache(maxsize=16)
def _select_mode_indices(geometry: Geometry) -> Array:
    """Return flat indices of independent complex modes, from the lowest L, spaced geometrically in rank."""
    candidates = geometry.find_independent_modes()
    ell = geometry.ell.ravel()[candidates]
    mode_count = min(_MODE_COUNT, len(candidates))
    skipped_count = max(int(np.count_nonzero(ell < _LARGE_SCALE_ELL)) - mode_count, 0)
    ranks = np.arange(mode_count) + np.geomspace(1, skipped_count + 1, mode_count).astype(int) - 1
    return geometry.device.asarray(candidates[np.argsort(ell, kind="stable")[ranks]])


def extract_large_scale_modes(field: Field) -> Array:
    """Return the real and then the imaginary parts of each component's selected modes, along one axis."""
    geometry = field.grid
    component_count = len(field.components)
    all_modes = field.to(geometry.harmonic_basis).array.reshape(*field.batch_shape, component_count, -1)
    modes = all_modes[..., _select_mode_indices(geometry)]
    real_values = np.concatenate([modes.real, modes.imag], axis=-1)
    return real_values.reshape(*field.batch_shape, component_count * real_values.shape[-1])


def collect_map_series(statistics: Mapping[str, np.ndarray], posterior: Posterior) -> dict[str, np.ndarray]:
    """Return the power and each large-scale mode of the monitored fields, as (chains, draws), by name.

    A series that is constant by construction is omitted; the power still reveals a chain that does not move.
    The early draws of a resumed run may lack the modes, which are included once they cover half of the draws.
    """
    series: dict[str, np.ndarray] = {}
    for name in list_monitored_fields(posterior):
        powers = split_into_scalars({f"power_{name}": statistics[f"power_{name}"]})
        series |= {key: values for key, values in powers.items() if values.any()}
        modes = statistics.get(f"modes_{name}")
        if modes is None:
            continue
        is_recorded = np.isfinite(modes).all(axis=(0, *range(2, modes.ndim)))
        if is_recorded.mean() >= 0.5:
            recorded = split_into_scalars({f"modes_{name}": modes[:, is_recorded]})
            series |= {key: values for key, values in recorded.items() if np.ptp(values) > 0}
    return series
