"""Grids, and fields of each spin and basis on them."""

from fieldlens.fields.arithmetic import dot, stack, where
from fieldlens.fields.bases import (
    EBFourier,
    EBMap,
    Fourier,
    Map,
    QUFourier,
    QUMap,
    TEBFourier,
    TEBMap,
    TQUFourier,
    TQUMap,
)
from fieldlens.fields.basis import Basis
from fieldlens.fields.binning import AnnularBins, validate_bin_edges
from fieldlens.fields.field import Field, Spin
from fieldlens.fields.geometry import Geometry
from fieldlens.fields.grid import Grid
from fieldlens.fields.multipoles import to_multipole, to_wavenumber
from fieldlens.fields.space import Space
from fieldlens.fields.spectra import BinnedSpectrum, correlation, power_spectrum
from fieldlens.fields.units import convert_quantity

__all__ = [
    "AnnularBins",
    "Basis",
    "BinnedSpectrum",
    "EBFourier",
    "EBMap",
    "Field",
    "Fourier",
    "Geometry",
    "Grid",
    "Map",
    "QUFourier",
    "QUMap",
    "Space",
    "Spin",
    "TEBFourier",
    "TEBMap",
    "TQUFourier",
    "TQUMap",
    "convert_quantity",
    "correlation",
    "dot",
    "power_spectrum",
    "stack",
    "to_multipole",
    "to_wavenumber",
    "validate_bin_edges",
    "where",
]
