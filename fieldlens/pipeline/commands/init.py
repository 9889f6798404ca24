"""``fieldlens init``: a commented configuration for a set of maps."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import tomli_w
from cyclopts import Parameter

from fieldlens.errors import InputError, MissingOptionError
from fieldlens.fields import Field
from fieldlens.instrument.example_survey import choose_multipole_range
from fieldlens.io import read_map
from fieldlens.io.fits.hdu_list import open_fits
from fieldlens.io.paths import PathLike, as_path, require_existing_file
from fieldlens.pipeline.commands.base import Command
from fieldlens.pipeline.output.survey_writer import CONFIG_FILE
from fieldlens.projection.pixel_coordinates import convert_pixel_to_world
from fieldlens.runtime import report_write_errors

# An example value for each option that a ``MissingOptionError`` can name.
_EXAMPLE_VALUES = {
    "unit": '"uK"',
    "convention": '"COSMO"',
    "patch": "{centre_deg = [30, -50], size_deg = 10, pixel_arcmin = 3}",
    "coordsys": '"galactic"',
    "layers": '["Q", "U"]',
    "weighted": "true",
    "flattened": "true",
}


def _format_comment(text: str) -> str:
    """Format any text as a single-line TOML comment."""
    printable_text = "".join(character if character.isprintable() else " " for character in text)
    return "# " + " ".join(printable_text.split())


def _is_utf8(name: str) -> bool:
    """Python decodes the bytes of a file name that are not UTF-8 as lone surrogates."""
    return not re.search("[\ud800-\udfff]", name)


def _format_paths(key: str, paths: Sequence[Path], config_directory: Path) -> str:
    """Format a TOML assignment of one path or several, relative to ``config_directory``."""
    names = [os.path.relpath(path, config_directory) for path in paths]
    for name in names:
        if not _is_utf8(name):
            raise InputError(f"{name!a}: a TOML file cannot contain a path that is not UTF-8; rename it")
    return tomli_w.dumps({key: names[0] if len(names) == 1 else names}).rstrip()


def _read_keyword(path: Path, *names: str) -> object:
    """Return the first of the keywords ``names`` that the first two FITS headers set, or None."""
    with open_fits(path) as hdus:
        return next((hdu.header[name] for hdu in hdus[:2] for name in names if hdu.header.get(name)), None)


def _describe_maps(maps: Field) -> str:
    ny, nx = maps.grid.shape
    dy, dx = np.abs(maps.grid.pixel_arcmin)
    longitude, latitude = np.round(convert_pixel_to_world(maps.grid.wcs, (nx - 1) / 2, (ny - 1) / 2), 2)
    return (
        f"{', '.join(maps.components)} on {ny} x {nx} pixels of {dy:.3g} x {dx:.3g} arcmin, "
        f"centred at ({longitude % 360:.2f}, {latitude:.2f}) degrees"
    )


def _generate_convention_lines(path: Path, maps: Field) -> Iterator[str]:
    unit = _read_keyword(path, "BUNIT", "UNITS", "UNIT")
    statement = f"The header says {unit}" if unit else "The header has no unit, so uK is assumed"
    yield f'{_format_comment(statement)}. If that is wrong, give "K", "mK" or "uK":'
    yield '# unit = "K"'
    if maps.spin:
        convention = _read_keyword(path, "POLCCONV", "POLCONV")
        statement = f"The header says {convention}" if convention else "The header has no sign of U"
        yield f'{_format_comment(statement)}. If check finds it wrong, give "COSMO" or "IAU":'
        yield '# convention = "IAU"'


def _generate_mask_and_beam_lines(path: Path, config_directory: Path) -> Iterator[str]:
    mask_paths = sorted(match for match in path.parent.glob("*[Mm]ask*.fits*") if _is_utf8(match.name))
    mask_line = _format_paths("mask", mask_paths[:1] or [config_directory / "mask.fits"], config_directory)
    yield f"\n# {mask_line}  # GIVE: weights from 0 to 1"
    fwhm_degrees = _read_keyword(path, "BMAJ")
    if isinstance(fwhm_degrees, float):
        yield f"beam = {60 * fwhm_degrees:.4g}  # the header's BMAJ in arcmin; or a table of B_l"
    else:
        yield '# beam = "beam.txt"  # GIVE: a table of l and B_l, or a Gaussian FWHM in arcmin'
    yield "# pixel_window = true  # if the beam does not include the pixel window"


def _generate_config_lines(paths: Sequence[Path], config_directory: Path) -> Iterator[str]:
    yield "# Fill in the lines marked GIVE, then run `fieldlens check`. Paths are relative to this file.\n"
    yield "[data]"
    yield _format_paths("maps", paths, config_directory)
    try:
        maps = read_map(paths)
    except MissingOptionError as error:
        spin = None
        nyquist = math.inf
        yield _format_comment(str(error))
        yield from (f"# {key} = {_EXAMPLE_VALUES[key]}  # GIVE" for key in error.option_names)
    else:
        spin = maps.spin
        nyquist = maps.grid.nyquist
        yield _format_comment(_describe_maps(maps))
        yield from _generate_convention_lines(paths[0], maps)
    yield from _generate_mask_and_beam_lines(paths[0], config_directory)
    is_temperature_only = spin == 0
    if not is_temperature_only:
        yield "# noise = 5.8  # GIVE: uK arcmin in each of Q and U, or a FITS stack of noise maps"
    yield '# transfer = "transfer.fits"  # if the map-maker filtered the maps'
    ell_min, ell_max = choose_multipole_range(nyquist)
    yield f"ell_min = {ell_min}\nell_max = {ell_max}\n"
    if is_temperature_only:
        yield "[temperature]\n# noise = 4.1  # GIVE: uK arcmin\n"
    elif spin != 2:
        yield "# To use the temperature too:\n# [temperature]\n# noise = 4.1\n"
    yield '[theory]\n# spectra = "lenspotentialCls.dat"  # unlensed; by default Planck 2018\n'
    yield '[model]\nsample = ["A_phi"]  # also P_cal, psi_pol_deg, eps_Q, eps_U, beta, delta_A_L, r'
    if is_temperature_only:
        yield 'fields = "T"'


class InitCommand(Command):
    """Write a configuration for a set of maps."""

    name = "init"

    @classmethod
    def run_cli(
        cls,
        maps: Annotated[list[str], Parameter(help="A FITS cube, or one file for each Stokes parameter.")],
        /,
        *,
        out: Annotated[str, Parameter(metavar="FILE", help="The configuration to write.")] = CONFIG_FILE,
    ) -> Iterator[str]:
        path = run_init(maps, out)
        yield f"Fill in the lines marked GIVE in {path}, then run: fieldlens check {path}"


def run_init(maps: Sequence[PathLike], out: PathLike = CONFIG_FILE) -> Path:
    """Write a configuration from the FITS headers, with a line marked GIVE for each setting that they lack.

    Args:
        maps: One FITS cube, or one file for each Stokes parameter.
        out: The configuration file to create.

    Returns:
        The path of the configuration.

    Raises:
        InputError: If ``out`` exists, or the maps cannot be read.
    """
    path = as_path(out)
    if path.exists():
        raise InputError(f"{path}: already exists; choose another name with --out")
    map_paths = [require_existing_file(name) for name in maps]
    text = "\n".join(_generate_config_lines(map_paths, path.absolute().parent)) + "\n"
    with report_write_errors(path), path.open("x", encoding="utf-8") as file:
        file.write(text)
    return path
