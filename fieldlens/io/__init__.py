"""Readers and writers: maps and masks in FITS, spectra and beams in text tables, and chains in zarr."""

from fieldlens.io.chains.datatree import read_chain, write_chain
from fieldlens.io.fits.map_reader import read_map, read_mask, read_weights
from fieldlens.io.fits.stack_reader import read_stack, read_weight_stack
from fieldlens.io.fits.transfer_reader import read_transfer
from fieldlens.io.fits.writer import write_map, write_stack, write_transfer
from fieldlens.io.interop import from_ndmap, from_xarray, to_ndmap, to_xarray
from fieldlens.io.tables.beams import read_beam, read_beam_covariance
from fieldlens.io.tables.catalogues import read_catalogue
from fieldlens.io.tables.spectra import read_spectra
from fieldlens.projection.patch import Patch
from fieldlens.projection.wcs import patch_wcs, require_same_sky

__all__ = [
    "Patch",
    "from_ndmap",
    "from_xarray",
    "patch_wcs",
    "read_beam",
    "read_beam_covariance",
    "read_catalogue",
    "read_chain",
    "read_map",
    "read_mask",
    "read_spectra",
    "read_stack",
    "read_transfer",
    "read_weight_stack",
    "read_weights",
    "require_same_sky",
    "to_ndmap",
    "to_xarray",
    "write_chain",
    "write_map",
    "write_stack",
    "write_transfer",
]
