"""The posterior mean and standard deviation of maps, and spectra that test their convergence."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from fieldlens.errors import InputError
from fieldlens.fields import Basis, BinnedSpectrum, Field, Grid, Map, Spin, power_spectrum
from fieldlens.fields.field import get_field_class

if TYPE_CHECKING:
    import xarray

_SPINS_BY_COMPONENT_COUNT: dict[int, Spin] = {1: 0, 2: 2, 3: (0, 2)}


def _get_chain_maps(chain: "xarray.DataTree", group: str, name: str) -> "xarray.DataArray":
    """Return the maps of the field ``name`` in ``group``, with one map per chain."""
    if group not in chain.children or name not in chain.children[group].data_vars:
        raise InputError(
            f"chain has no variable {name!r} in the group {group}; "
            "sample with a derived= function that returns this field"
        )
    return chain.children[group].dataset[name]


def _build_field(pixels: np.ndarray, template: "xarray.DataArray", grid: Grid) -> Field:
    """Return ``pixels`` as a field with the Stokes components of ``template``."""
    component_count = template.sizes.get(f"{template.name}_stokes", 1)
    return get_field_class(_SPINS_BY_COMPONENT_COUNT[component_count], Basis.STOKES_MAP)(pixels, grid)


def posterior_maps(chain: "xarray.DataTree", name: str, grid: Grid) -> tuple[Field, Field]:
    """Compute the posterior mean and standard deviation of each pixel of a derived field.

    Args:
        chain: The result of ``sample`` or ``read_chain``.
        name: The name of a field that the ``derived`` function of ``sample`` returned, such as ``"kappa"``.
        grid: The grid of that field.

    Returns:
        The mean and the standard deviation over all chains, in the field's units. Each is a ``Map``,
        ``QUMap`` or ``TQUMap`` on ``grid``, with the batch shape of the data.

    Raises:
        InputError: If ``chain`` has no derived field ``name``, or its shape does not match ``grid``.
    """
    means = _get_chain_maps(chain, "posterior_mean", name)
    variances = _get_chain_maps(chain, "posterior_variance", name)
    mean = means.values.mean(axis=0)
    sd = np.sqrt(variances.values.mean(axis=0) + means.values.var(axis=0))
    return _build_field(mean, means, grid), _build_field(sd, means, grid)


def half_chain_spectra(
    chain: "xarray.DataTree", name: str, mask: Map, bins: ArrayLike = 30
) -> dict[str, BinnedSpectrum]:
    """Compute the spectra of the mean maps of two halves of the chains, and of their difference.

    The spectrum of the difference measures the Monte Carlo noise of the mean map.

    Args:
        chain: The result of ``sample`` or ``read_chain``, with at least 2 chains.
        name: The name of a latent or derived field.
        mask: Pixel weights on the grid of that field. The spectra are divided by their mean square.
        bins: Bin edges, or a number of equal bins; see ``power_spectrum``.

    Returns:
        Raw C_l, in the field's units squared times steradians, under the keys ``"first half"``,
        ``"second half"`` and ``"difference"``.

    Raises:
        InputError: If ``chain`` has no field ``name``, or has only one chain.
    """
    means = _get_chain_maps(chain, "posterior_mean", name)
    if len(means) < 2:
        raise InputError(f"half_chain_spectra requires at least 2 chains; got {len(means)}")
    window = mask / float(np.sqrt((mask.array**2).mean()))
    first, second = (
        window * _build_field(half.mean(axis=0), means, mask.grid) for half in np.array_split(means.values, 2)
    )
    maps = {"first half": first, "second half": second, "difference": first - second}
    return {label: power_spectrum(field, bins=bins) for label, field in maps.items()}
