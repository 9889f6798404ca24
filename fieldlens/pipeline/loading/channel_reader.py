"""Reads the maps, noise, mask and transfer function of one channel."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fieldlens.errors import InputError, prefix_errors_with
from fieldlens.fields import Field, Grid, Map, QUMap
from fieldlens.fields.grid import ARCMIN
from fieldlens.fields.spectra import BinnedSpectrum
from fieldlens.instrument import (
    Frame,
    Noise,
    Survey,
    depth_mask,
    downgrade,
    downgrade_weights,
    estimate_noise,
    estimate_transfer,
    sign_flips,
    source_mask,
    transfer_residuals,
)
from fieldlens.instrument.noise.sign_flipping import find_observed_pixels
from fieldlens.io import (
    Patch,
    read_catalogue,
    read_map,
    read_mask,
    read_stack,
    read_transfer,
    read_weight_stack,
    read_weights,
    require_same_sky,
)
from fieldlens.io.tables.spectra import read_noise_spectrum
from fieldlens.pipeline.config.config_file import ConfigFile
from fieldlens.pipeline.config.key_roles import KeyRole
from fieldlens.pipeline.loading.beam_reader import find_window_nside, read_channel_beam
from fieldlens.theory import Beam, Response

if TYPE_CHECKING:
    from fieldlens.pipeline.config.channel_tables import ChannelSpec

# One in this many pairs of transfer simulations is held out of the fit.
_PAIRS_PER_HOLDOUT = 5
_MIN_OBSERVATIONS = 16


class TransferCheck(NamedTuple):
    """The spectra of the held-out transfer simulations: the residual of the fit, and the signal."""

    residual: BinnedSpectrum
    signal: BinnedSpectrum


class ChannelReader:
    """Reads the files of one channel, and requires that they cover the pixels of the primary channel's maps.

    Attributes:
        observable: The quantity in the maps.
        table: The channel's settings.
        maps: The raw maps, at the resolution of the files.
        downgraded_mask: The pixel mask after ``downgrade``.
    """

    def __init__(
        self, config_file: ConfigFile, spec: "ChannelSpec", primary_reader: "ChannelReader | None" = None
    ) -> None:
        self.observable = spec.observable
        self.table = table = spec.table
        self._config_file = config_file
        self._primary_reader = primary_reader or self
        with prefix_errors_with(config_file.path):
            patch = table.patch and Patch(**table.patch.model_dump())
        self._grid_options: dict[str, Any] = {"dtype": config_file.config.model.dtype, "patch": patch}
        self._stokes_options: dict[str, Any] = self._grid_options | {
            "unit": table.unit,
            "convention": table.convention,
            "flattened": table.flattened,
        }
        map_paths = [config_file.resolve_path(name) for name in table.maps]
        self._map_path = map_paths[0]
        self.maps = self._read_maps(map_paths)
        if primary_reader:
            self.maps = self._align_to_primary_grid(self.maps, self._map_path)
        self._window_nside = find_window_nside(config_file, table)
        self._depth = self._read_depth()
        self._noise_maps = self._read_noise_maps()
        self._mask = self._build_mask()
        with prefix_errors_with(config_file.path):
            self.downgraded_mask = downgrade_weights(self._mask, table.downgrade).to(Map)

    def _read_maps(self, paths: Path | list[Path]) -> Field:
        table = self.table
        return read_map(
            paths,
            layers=table.layers,
            coordsys=table.coordsys,
            weighted=table.weighted,
            **self._stokes_options,
        )

    def _align_to_primary_grid(self, field: Field, path: Path) -> Field:
        """Return a field that was read from ``path`` on the primary channel's grid, which it must match."""
        primary_reader = self._primary_reader
        require_same_sky(primary_reader.maps, field, primary_reader._map_path, path)
        return field.wrap(field.array, primary_reader.maps.grid)

    def _read_stack(self, name: str) -> Field:
        """Read a stack as Q and U maps. A scalar stack is duplicated, since noise estimates take QU maps."""
        path = self._config_file.resolve_path(name)
        stack = self._align_to_primary_grid(read_stack(path, **self._stokes_options), path)
        if self.observable.is_polarization:
            if stack.spin != 2:
                raise InputError(
                    f"{path}: must be a stack of Q and U maps, of shape (maps, 2, ny, nx); "
                    f"got {stack.array.shape}"
                )
            return stack
        if stack.spin != 0:
            raise InputError(
                f"{path}: must be a stack of {self.observable.name} maps, of shape (maps, ny, nx); "
                f"got {stack.array.shape}"
            )
        return QUMap(np.stack([stack.array, stack.array], axis=1), stack.grid)

    def _read_noise_maps(self) -> Field | None:
        """Read the stack of noise maps, or build one from sign flips of the observations."""
        table = self.table
        if table.observations is None:
            return self._read_stack(table.noise) if isinstance(table.noise, str) else None
        observations = self._read_stack(table.observations)
        weights = None
        if table.weights is not None:
            path = self._config_file.resolve_path(table.weights)
            weights = self._align_to_primary_grid(read_weight_stack(path, **self._grid_options), path)
        with prefix_errors_with(self._noise_maps_path):
            count = observations.batch_shape[0]
            if count < _MIN_OBSERVATIONS:
                raise InputError(f"observations must contain at least {_MIN_OBSERVATIONS} maps; got {count}")
            return sign_flips(observations, 0, weights)

    @property
    def _noise_maps_path(self) -> Path:
        return self._config_file.resolve_path(self.table.observations or str(self.table.noise))

    def _read_depth(self) -> Field | None:
        """Return the noise depth in uK arcmin, or None if it must be estimated from noise maps."""
        table = self.table
        is_polarization = self.observable.is_polarization
        if isinstance(table.noise, float) or table.noise_spectrum:
            planes = self.maps.planes[-2:] if is_polarization else self.maps.planes[:1]
            return Map(find_observed_pixels(planes) * float(table.noise or 1), self.maps.grid)
        if table.depth is None:
            return None
        path = self._config_file.resolve_path(table.depth)
        depth = self._align_to_primary_grid(
            read_weights(path, coordsys=table.coordsys, **self._grid_options), path
        )
        with prefix_errors_with(path):
            if depth.spin != 0:
                depth = depth["P" if is_polarization else "T"]
            Noise(depth)  # validates the values
        return depth

    def _build_mask(self) -> Map:
        """Multiply the mask file, the depth mask and the source mask, as far as they are configured."""
        table = self.table
        masking = self._config_file.config.masking
        grid = self.maps.grid
        mask: Field = Map(np.ones(grid.shape), grid)
        if table.mask is not None:
            path = self._config_file.resolve_path(table.mask)
            mask = read_mask(path, layers=table.mask_layers, coordsys=table.coordsys, **self._grid_options)
            mask = self._align_to_primary_grid(mask, path)
        if masking.depth_threshold is not None:
            depth = self._depth
            if depth is None:
                assert self._noise_maps is not None
                with prefix_errors_with(self._noise_maps_path):
                    depth = estimate_noise(self._noise_maps).depth
            mask = mask * depth_mask(depth, masking.depth_threshold, masking.taper)
        if masking.sources is not None and self.observable.is_cmb:
            mask = mask * self._build_source_mask(self._config_file.resolve_path(masking.sources))
        return mask.to(Map)

    def _build_source_mask(self, catalogue_path: Path) -> Field:
        masking = self._config_file.config.masking
        ra, dec, radii = read_catalogue(catalogue_path)
        radius = masking.source_radius if radii is None else radii
        with prefix_errors_with(catalogue_path):
            mask = source_mask(self.maps.grid, ra, dec, radius, masking.source_taper)
        if mask.array.all():
            warnings.warn(
                f"{catalogue_path}: none of its {len(ra)} sources lies on the map; is RA in degrees?",
                stacklevel=2,
            )
        return mask

    def read_additional_maps(self, path: Path) -> Field:
        """Read another data set of this channel, with the same reader options."""
        return self._align_to_primary_grid(self._read_maps(path), path)

    def to_working_grid(self, frame: Frame, maps: Field) -> Field:
        """Downgrade maps from the resolution of the files, and place them on the working grid."""
        return frame.enter(downgrade(maps, self.table.downgrade, self._mask))

    def build_channel_arguments(self, frame: Frame) -> tuple[dict[str, Any], Field | None]:
        """Return the channel's arguments of ``Survey``, except ``beam``, and any noise maps.

        Both are on the working grid.
        """
        table = self.table
        file_grid = self.maps.grid
        mask = frame.enter(self.downgraded_mask).to(Map)
        noise, noise_maps = self._build_noise_model(frame, mask)
        transfer = None
        if table.transfer:
            path = self._config_file.resolve_path(table.transfer)
            transfer = read_transfer(path, file_grid, table.transfer_centred)
        pixel_window = file_grid.pixel_arcmin if table.pixel_window is True else float(table.pixel_window)
        if self._window_nside:
            pixel_window = 0.0  # the beam includes it
        arguments = {
            "sees": self.observable.name,
            "mask": mask,
            "noise": noise,
            "transfer": transfer,
            "pixel_window": pixel_window,
            "ell_min": table.ell_min,
            "ell_max": table.ell_max,
        }
        return arguments | table.get_values(KeyRole.CHANNEL_OPTION), noise_maps

    def _build_noise_model(self, frame: Frame, mask: Map) -> tuple[Noise | float, Field | None]:
        """Return the noise model or the white-noise level, and the noise maps that it was fitted to."""
        table = self.table
        if self._noise_maps is not None:
            noise_maps = self.to_working_grid(frame, self._noise_maps)
            with prefix_errors_with(self._noise_maps_path):
                noise = estimate_noise(noise_maps, mask)
            if self.observable.is_polarization:
                return noise, noise_maps
            return replace(noise, depth=noise.depth["Q"]), noise_maps["Q"]
        if table.noise_spectrum:
            path = self._config_file.resolve_path(table.noise_spectrum)
            return _read_isotropic_noise(path, mask.grid, table.ell_min, table.ell_max), None
        if isinstance(table.noise, float) and not table.ell_knee:
            return table.noise, None
        assert self._depth is not None
        depth = frame.enter(downgrade_weights(self._depth, table.downgrade))
        if table.ell_knee:
            return Noise.with_knee(depth, table.ell_knee, table.knee_slope), None
        return Noise(depth), None

    def has_same_beam(self, other: "ChannelReader") -> bool:
        """Return whether ``read_beam`` would give the same beam for both channels."""
        has_same_keys = self.table.get_values(KeyRole.BEAM) == other.table.get_values(KeyRole.BEAM)
        return has_same_keys and self._window_nside == other._window_nside

    def read_beam(self) -> Beam:
        """Read the beam, including any HEALPix pixel window."""
        return read_channel_beam(self._config_file, self.table, self._window_nside)

    def fit_transfer(self, survey: Survey, frame: Frame) -> tuple[Survey, TransferCheck]:
        """Return ``survey`` with a transfer function fitted to ``transfer_simulations``, and its check."""
        names = self.table.transfer_simulations or []
        observed, projected = (self.to_working_grid(frame, self._read_stack(name)) for name in names)
        with prefix_errors_with(*map(self._config_file.resolve_path, names)):
            count = observed.batch_shape[0]
            if count < 2 or projected.batch_shape != (count,):
                raise InputError(
                    "the stacks of transfer_simulations must have the same length, of at least 2; "
                    f"got {count} and {projected.batch_shape[0]}"
                )
            holdout_count = max(1, count // _PAIRS_PER_HOLDOUT)
            transfer = estimate_transfer(
                observed[holdout_count:], projected[holdout_count:], survey.primary_channel.mask
            )
            survey = survey.replace(transfer=transfer)
        channel = survey.primary_channel
        residual, signal = transfer_residuals(
            transfer, observed[:holdout_count], projected[:holdout_count], channel.mask, channel.fourier_mask
        )
        return survey, TransferCheck(residual, signal)


def _read_isotropic_noise(path: Path, grid: Grid, ell_min: float, ell_max: float) -> Noise:
    """Read a noise spectrum. Outside the analysed band the power is at least that at the nearer band edge."""
    ell, spectrum = read_noise_spectrum(path)
    first_ell = max(ell_min, 2)
    power = np.interp(np.clip(grid.multipole, first_ell, ell_max), ell, spectrum)
    if ell[0] > first_ell or ell[-1] < ell_max or not power.min() > 0:
        raise InputError(
            f"{path}: noise_spectrum must be positive from l = {ell_min:g} to {ell_max:g}; "
            f"got l = {ell[0]:g} to {ell[-1]:g}, with a minimum of {power.min():g} in that band"
        )
    white_power = np.median(power)
    # The mask scatters noise from outside the band into it, so that noise must not be understated.
    power = np.maximum(power, np.interp(grid.multipole, ell, spectrum))
    depth = Map(np.full(grid.shape, white_power**0.5 / ARCMIN), grid)
    return Noise(depth, Response(power / white_power, grid))
