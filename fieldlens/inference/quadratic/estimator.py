"""Quadratic estimators of the lensing potential and of its curl (Eq. 33 of Millea et al. 2021)."""

import math
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fieldlens.backends import Array, find_fast_fft_length
from fieldlens.errors import InputError
from fieldlens.fields import Basis, EBFourier, Field, Fourier, Grid, Space, Spin
from fieldlens.fields.field import get_field_class
from fieldlens.fields.resampling import copy_modes, find_common_orders, resample_grid
from fieldlens.inference.quadratic.filtering import build_inverse_variance_filter
from fieldlens.instrument import pixel_variance
from fieldlens.lensing.mode_coupling import (
    ESTIMATOR_PAIRS,
    EstimatorTerm,
    FourierConvolver,
    TEBMatrix,
    build_estimator_terms,
    compute_sandwich,
)
from fieldlens.operators import Operator, as_operator, fourier_filter
from fieldlens.operators.fourier_approximation import compute_fourier_entries
from fieldlens.theory import Spectra, fiducial_spectra, lensed_spectra

# The indices of the two reconstructions, along the axis that stacks them.
LENSING = 0
CURL = 1

_PAIRS_BY_COMBINATION = {"MV": ESTIMATOR_PAIRS, "POL": ("EE", "EB", "BB")}
# A response below this fraction of the largest one is the rounding error of a convolution.
_MIN_RELATIVE_RESPONSE = 1e-11


def parse_pairs(names: str | Collection[str]) -> tuple[str, ...]:
    """Expand names of pairs or of combinations, in any case, to distinct pairs in their standard order."""
    if isinstance(names, str):
        names = [names]
    selected: set[str] = set()
    for name in names:
        key = str(name).strip().upper()
        matches = _PAIRS_BY_COMBINATION.get(key) or {key, key[::-1]}.intersection(ESTIMATOR_PAIRS)
        if not matches:
            raise InputError(
                f"pairs: there is no estimator {name!r}; expected {', '.join(ESTIMATOR_PAIRS)}, pol or MV"
            )
        selected.update(matches)
    if not selected:
        raise InputError("pairs must contain at least one pair, such as EB; it is empty")
    return tuple(pair for pair in ESTIMATOR_PAIRS if pair in selected)


class Legs(NamedTuple):
    """The factors that a quadratic estimator multiplies, in pixel space on its padded grid.

    Attributes:
        value: The filtered maps, of shape ``(..., 1, plane_count, ny, nx)``.
        gradient: The y and x derivatives of the weighted maps, of shape ``(..., 2, plane_count, ny, nx)``.
    """

    value: Array
    gradient: Array


def _apply_matrix(matrix: TEBMatrix, modes: Mapping[str, Array], row_names: Collection[str]) -> Array:
    """Return the rows ``row_names`` of ``matrix @ modes``, stacked along axis -3."""
    rows = []
    for name in row_names:
        terms = [weight * modes[entry[1]] for entry, weight in matrix.items() if entry[0] == name]
        rows.append(sum(terms[1:], terms[0]) if terms else np.zeros_like(next(iter(modes.values()))))
    return np.stack(rows, -3)


def _find_max_orders(grid: Grid, ell_max: float) -> tuple[int, int]:
    """Return the highest Fourier orders along y and x that are below the Nyquist lines and ``ell_max``."""
    resolved_y, resolved_x = find_common_orders(grid.shape)
    order_y = min(resolved_y, ell_max / abs(grid.ly[1, 0]))
    order_x = min(resolved_x, ell_max / abs(grid.lx[0, 1]))
    return int(order_y), int(order_x)


def _validate_multipole_ranges(grid: Grid, ell_min: float, ell_max: float, L_max: float) -> None:
    if not 0 <= ell_min < ell_max <= grid.nyquist:
        raise InputError(
            f"ell_min and ell_max must increase from 0 or more to at most {grid.nyquist:.0f}, the Nyquist "
            f"multipole of the grid; got {ell_min:g} and {ell_max:g}"
        )
    fundamental = grid.ell[grid.ell > 0].min()
    if not L_max > fundamental:
        raise InputError(
            f"L_max must exceed {fundamental:.0f}, the lowest multipole of the grid; got {L_max}"
        )


class QuadraticEstimator:
    """The quadratic estimator (QE) of one pair of maps, or the minimum-variance combination of several.

    It applies to periodic maps without a mask; see ``quadratic_spectra`` for masked ones. Calling it on maps,
    or on a batch of them, returns the lensing potential with unit response. Products are formed on a padded
    grid on which no wave vector is aliased, so every mode below the Nyquist lines is exact.

    Args:
        grid: The grid of the maps.
        noise: The white noise level of Q and of U in uK arcmin, with T's level lower by sqrt(2); or the
            noise covariance.
        ell_min: The lower limit of the multipoles of the maps that are used.
        ell_max: Their upper limit, at most ``grid.nyquist``.
        pairs: Any of TT, TE, EE, TB, EB and BB; or ``"pol"`` for the pairs without T, or ``"MV"`` for all.
        beam: A function of the multipole, or an operator. Modes at which it is zero are not used.
        spectra: The spectra of the maps; by default Planck 2018. Unlensed spectra are lensed first.
        weights: Other spectra for the estimator's weights only. They are not lensed.
        L_max: The upper limit of the multipoles to reconstruct. A lower one is faster.

    Attributes:
        grid: The grid of the maps and of the estimates.
        pairs: The pairs that are combined, such as ``("EE", "EB", "BB")``.

    Raises:
        InputError: If a multipole limit or a pair is invalid, the spectra end below ``ell_max`` or give the
            pairs no weight, or no mode in the range has a positive beam, or one has no noise.
    """

    def __init__(
        self,
        grid: Grid,
        noise: float | Operator,
        ell_min: float,
        ell_max: float,
        pairs: str | Collection[str] = "pol",
        *,
        beam: Callable[[np.ndarray], ArrayLike] | Operator | float = 1.0,
        spectra: Spectra | None = None,
        weights: Spectra | None = None,
        L_max: float = math.inf,
    ) -> None:
        self.grid = grid
        self.pairs = parse_pairs(pairs)
        self._components = [name for name in "TEB" if any(name in pair for pair in self.pairs)]
        _validate_multipole_ranges(grid, ell_min, ell_max, L_max)

        if spectra is None:
            spectra = fiducial_spectra(lensed=True)
        self._signal = self._evaluate_spectra(spectra if spectra.lensed else lensed_spectra(spectra), ell_max)
        self._has_custom_weights = weights is not None
        weight_spectra = self._signal if weights is None else self._evaluate_spectra(weights, ell_max)
        self._terms = build_estimator_terms(self.pairs, weight_spectra)
        if not self._terms:
            raise InputError(f"the spectra give the pairs {', '.join(self.pairs)} no weight")

        beam_operator = beam if isinstance(beam, Operator) else fourier_filter(grid, beam)
        self._filter = build_inverse_variance_filter(
            self._components,
            self.pairs,
            signal=self._signal,
            noise=self._evaluate_noise(noise),
            beam=self._evaluate_operator(beam_operator),
            is_in_range=(grid.ell > ell_min) & (grid.ell < ell_max),
        )

        self._input_orders = _find_max_orders(grid, ell_max)
        self._output_orders = _find_max_orders(grid, min(L_max, 2 * ell_max))
        ny, nx = (
            find_fast_fft_length(max(2 * input_order + output_order, 2 * output_order) + 1)
            for input_order, output_order in zip(self._input_orders, self._output_orders, strict=True)
        )
        self._padded_grid = resample_grid(grid, (ny, nx))
        self._is_requested = copy_modes(
            (grid.ell > 0) & (grid.ell < L_max), np.zeros(grid.fourier_shape, bool), self._output_orders
        )

    def _evaluate_spectra(self, spectra: Spectra, ell_max: float) -> TEBMatrix:
        """Return the nonzero spectra that couple the used components, as eigenvalues of their covariance."""
        names = [component + component for component in self._components]
        if "T" in self._components and len(self._components) > 1:
            names.append("TE")
        matrix = {}
        for name in names:
            spectrum = spectra[name]
            if spectrum.ell_max < ell_max:
                raise InputError(
                    f"{name} of {spectra.source} must extend to ell_max = {ell_max:g}; "
                    f"it ends at l = {spectrum.ell_max:g}"
                )
            if spectrum.values.any():
                matrix[name] = spectrum(self.grid.ell) / self.grid.spectrum_normalization
        if "TE" in matrix:
            matrix["ET"] = matrix["TE"]
        return matrix

    def _evaluate_noise(self, noise: float | Operator) -> TEBMatrix:
        if isinstance(noise, Operator):
            return self._evaluate_operator(noise)
        variance = pixel_variance(noise, self.grid)
        return {"TT": variance / 2, "EE": variance, "BB": variance}

    @property
    def _spin(self) -> Spin:
        if "T" not in self._components:
            return 2
        return 0 if self._components == ["T"] else (0, 2)

    def _evaluate_operator(self, operator: Operator) -> TEBMatrix:
        """Return the Fourier-diagonal entries of ``operator``, which must act on every used component."""
        operator = as_operator(operator)
        space = Space(self.grid, self._spin if operator.spin is None else operator.spin)
        entries = compute_fourier_entries(operator, space)
        for component in self._components:
            if component + component not in entries:
                raise InputError(f"{operator!r} does not act on {component}, which pairs={self.pairs} needs")
        return entries

    @property
    def has_joint_filter(self) -> bool:
        """Whether the inverse-variance filter mixes T and E."""
        return "TE" in self._filter.weights

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_convolver"}

    @cached_property
    def _convolver(self) -> FourierConvolver:
        return FourierConvolver(self.grid, self._padded_grid.shape, self._input_orders)

    def _compute_covariance(
        self, map_covariance: TEBMatrix, other_terms: list[EstimatorTerm] | None = None
    ) -> np.ndarray:
        """Return the covariance of the unnormalized estimator with itself, or with ``other_terms``."""

        def gather_matrix(matrix: TEBMatrix) -> TEBMatrix:
            return {entry: self._convolver.gather_modes(array) for entry, array in matrix.items()}

        def gather_terms(terms: list[EstimatorTerm]) -> list[EstimatorTerm]:
            return [EstimatorTerm(term.selection, gather_matrix(term.gradient_weights)) for term in terms]

        first = gather_terms(self._terms)
        second = first if other_terms is None else gather_terms(other_terms)
        return self._convolver.compute_estimator_covariance(first, gather_matrix(map_covariance), second)

    @cached_property
    def responses(self) -> np.ndarray:
        """The mean of ``compute_unnormalized`` for a unit mode of the potential and of the curl.

        Its shape is ``(2, *grid.fourier_shape)``, and it is 0 where there is no estimate.
        """
        true_terms = (
            build_estimator_terms(ESTIMATOR_PAIRS, self._signal) if self._has_custom_weights else None
        )
        responses = self._compute_covariance(self._filter.weights, true_terms)
        scaled = responses / np.maximum(self.grid.ell, 1) ** 2
        return np.where(self._is_requested & (scaled > _MIN_RELATIVE_RESPONSE * scaled.max()), responses, 0)

    def _normalize_variance(self, variance: np.ndarray) -> np.ndarray:
        """Convert the variance of the unnormalized estimator to N0."""
        is_usable = self.responses > 0
        noise = self.grid.spectrum_normalization * variance / np.where(is_usable, self.responses, 1) ** 2
        return np.where(is_usable, noise, np.inf)

    @cached_property
    def _stacked_n0(self) -> np.ndarray:
        if self._filter.is_exact_inverse and not self._has_custom_weights:
            return self._normalize_variance(self.responses)  # the variance of an optimal estimator
        return self._normalize_variance(self._compute_covariance(self._filter.filtered_covariance))

    @property
    def n0(self) -> np.ndarray:
        """The N0 noise of each mode of the potential, as a raw spectrum of shape ``grid.fourier_shape``.

        It is infinite where there is no estimate.
        """
        return self._stacked_n0[LENSING]

    @property
    def curl_n0(self) -> np.ndarray:
        """The N0 noise of each mode of ``curl``, in the same form as ``n0``."""
        return self._stacked_n0[CURL]

    def compute_realized_n0(self, filtered: Field) -> np.ndarray:
        """Compute N0 from the power that one realization has in each mode (the semi-analytic N0).

        Args:
            filtered: An unbatched result of ``filter_maps``.

        Returns:
            The raw spectra of the potential and of the curl, of shape ``(2, *grid.fourier_shape)``.
        """
        modes = {
            component: self.grid.device.to_host(array).astype(complex)
            for component, array in self._split_components(filtered).items()
        }
        power = {
            entry: (modes[entry[0]] * modes[entry[1]].conj()).real / self.grid.size
            for entry in self._filter.filtered_covariance
        }
        return self._normalize_variance(self._compute_covariance(power))

    def _multiply_on_device(self, left: TEBMatrix, right: TEBMatrix) -> TEBMatrix:
        """Return ``left @ right`` on the grid's device and in its precision."""
        identity = {component + component: 1.0 for component in self._components}
        product = compute_sandwich(left, right, identity)
        return {entry: self.grid.device.asarray(array, self.grid.dtype) for entry, array in product.items()}

    @cached_property
    def _device_filter(self) -> TEBMatrix:
        return self._multiply_on_device(self._filter.weights, self._filter.inverse_beam)

    @cached_property
    def _device_terms(self) -> list[EstimatorTerm]:
        # The scale makes an inverse FFT on the padded grid give the pixel values of the original grid.
        scale = {
            entry: (inverse_gain > 0) * self._padded_grid.size / self.grid.size
            for entry, inverse_gain in self._filter.inverse_beam.items()
        }
        return [
            EstimatorTerm(
                selection=self._multiply_on_device(term.selection, scale),
                gradient_weights=self._multiply_on_device(term.gradient_weights, scale),
            )
            for term in self._terms
        ]

    @cached_property
    def _derivatives(self) -> Array:
        """The Fourier multipliers of d/dy and d/dx, stacked on the device."""
        grid = self.grid
        return grid.device.asarray(1j * np.stack(np.broadcast_arrays(grid.ly, grid.lx)), grid.complex_dtype)

    @cached_property
    def _normalizations(self) -> Array:
        inverse_responses = 1 / np.where(self.responses > 0, self.responses, np.inf)
        return self.grid.device.asarray(inverse_responses, self.grid.dtype)

    def _split_components(self, maps: Field) -> dict[str, Array]:
        """Return the Fourier modes of each of T, E and B in ``maps``."""
        if not isinstance(maps, Field):
            raise InputError(f"maps must be a field, such as QUMap(array, grid); got {type(maps).__name__}")
        self.grid.require_same(maps.grid, "use an estimator and maps")
        modes = maps.to(Basis.EB_FOURIER)
        for component in self._components:
            if component not in modes.components:
                raise InputError(f"pairs={self.pairs} needs {component}, which a {type(maps).__name__} lacks")
        return {name: modes.planes[..., index, :, :] for index, name in enumerate(modes.components)}

    def filter_maps(self, maps: Field) -> Field:
        """Deconvolve the beam from periodic maps, and apply the inverse of their covariance.

        Args:
            maps: A field in uK on ``grid``, with any batch shape.

        Returns:
            A field of the same spin in the harmonic basis, which is zero in the modes that are not used.

        Raises:
            InputError: If ``maps`` is not a field on ``grid``, or lacks a component that the pairs need.
        """
        modes = self._split_components(maps)
        field_class = get_field_class(maps.spin, Basis.EB_FOURIER)
        planes = _apply_matrix(self._device_filter, modes, field_class.components)
        return field_class.from_planes(planes, self.grid)

    def _compute_stokes_planes(self, matrices: list[TEBMatrix], modes: Mapping[str, Array]) -> Array:
        """Apply each matrix, and stack the resulting planes of T, or of Q and U, for a leg."""
        planes = []
        for matrix in matrices:
            if any(entry[0] == "T" for entry in matrix):
                planes.append(_apply_matrix(matrix, modes, "T"))
            else:
                polarization = EBFourier.wrap(_apply_matrix(matrix, modes, "EB"), self.grid)
                planes.append(polarization.to(Basis.STOKES_FOURIER).array)
        return np.concatenate(planes, -3)[..., None, :, :, :]

    def _to_padded_pixels(self, planes: Array) -> Array:
        device = self.grid.device
        padded = device.xp.zeros((*planes.shape[:-2], *self._padded_grid.fourier_shape), planes.dtype)
        return device.irfft2(copy_modes(planes, padded, self._input_orders), self._padded_grid.shape)

    def compute_legs(self, filtered: Field) -> Legs:
        """Transform filtered maps to the estimator's two legs, which can be paired with those of other maps.

        Args:
            filtered: A result of ``filter_maps``, or of another inverse-variance filter.

        Returns:
            An argument for ``compute_unnormalized``.
        """
        modes = self._split_components(filtered)
        terms = self._device_terms
        selected = self._compute_stokes_planes([term.selection for term in terms], modes)
        weighted = self._compute_stokes_planes([term.gradient_weights for term in terms], modes)
        return Legs(
            value=self._to_padded_pixels(selected),
            gradient=self._to_padded_pixels(self._derivatives[:, None] * weighted),
        )

    def compute_unnormalized(self, first: Legs, second: Legs | None = None) -> Field:
        """Compute the unnormalized estimator of Eq. 33 of Millea et al. 2021, symmetric in two sets of maps.

        Args:
            first: A result of ``compute_legs``.
            second: The legs of other maps; by default ``first``.

        Returns:
            A ``Fourier`` field with an additional last batch axis of length 2: the potential, then the curl.
        """
        grid = self.grid
        orderings = [(first, first)] if second is None else [(first, second), (second, first)]
        products = (
            left.value[..., index, :, :] * right.gradient[..., index, :, :]
            for left, right in orderings
            for index in range(left.value.shape[-3])
        )
        vector = next(products)
        for product in products:
            vector += product
        modes = grid.device.xp.zeros((*vector.shape[:-2], *grid.fourier_shape), grid.complex_dtype)
        copy_modes(grid.device.rfft2(vector), modes, self._output_orders)
        modes *= grid.size / self._padded_grid.size / len(orderings)
        d_dy, d_dx = self._derivatives[0], self._derivatives[1]
        vector_y, vector_x = modes[..., 0, :, :], modes[..., 1, :, :]
        divergence = d_dy * vector_y + d_dx * vector_x
        curl = d_dy * vector_x - d_dx * vector_y
        return Fourier.wrap(np.stack([-divergence, curl], -3), grid)

    def _reconstruct_potential(self, maps: Field, reconstruction_index: int) -> Field:
        unnormalized = self.compute_unnormalized(self.compute_legs(self.filter_maps(maps)))
        modes = unnormalized.array[..., reconstruction_index, :, :]
        if not np.isfinite(modes[..., 1, 1]).all():
            raise InputError("maps must not contain NaN or infinity; use quadratic_spectra for masked maps")
        return Fourier.wrap(modes * self._normalizations[reconstruction_index], self.grid)

    def __call__(self, maps: Field) -> Field:
        """Estimate the lensing potential.

        Args:
            maps: A periodic field in uK on ``grid``, with any batch shape.

        Returns:
            The potential in rad^2 with unit response, as a ``Fourier`` field of the same batch shape.

        Raises:
            InputError: If ``maps`` is not a finite field on ``grid``, or lacks a component of ``pairs``.
        """
        return self._reconstruct_potential(maps, LENSING)

    def curl(self, maps: Field) -> Field:
        """Estimate the potential of a curl deflection (-d/dy, d/dx), which is a null test of lensing.

        Args:
            maps: A periodic field in uK on ``grid``, with any batch shape.

        Returns:
            The curl potential in rad^2 with unit response, as a ``Fourier`` field of the same batch shape.

        Raises:
            InputError: If ``maps`` is not a finite field on ``grid``, or lacks a component of ``pairs``.
        """
        return self._reconstruct_potential(maps, CURL)
