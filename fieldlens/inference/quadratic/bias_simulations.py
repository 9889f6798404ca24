"""Sets of ten simulations, each reduced at once to its estimates of the mean field, RDN0, N1 and response."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from fieldlens.fields import Field, stack
from fieldlens.inference.quadratic.estimator import Legs
from fieldlens.inference.quadratic.masked_estimator import MaskedEstimator
from fieldlens.inference.quadratic.mean_field import subtract_mean_fields
from fieldlens.inference.quadratic.rdn0_n1 import (
    compute_independent_spectra,
    compute_mc_n0,
    compute_n1,
    compute_pair_spectrum,
    compute_rdn0_data_term,
)
from fieldlens.inference.quadratic.survey_simulator import Realizations, SurveySimulator
from fieldlens.runtime.random_streams import Stream, make_rng

type SetStatistics = dict[str, np.ndarray]

SIMULATIONS_PER_SET = 10


class BiasSimulator:
    """The task of a worker: one set of simulations.

    Args:
        build_estimator: Builds the estimator in a worker process.
        filtered_data: The batch of filtered data, on the host.
        seed: The seed, which with the index of a set determines its realizations.
        estimator: This process's result of ``build_estimator``, if it has one.
    """

    def __init__(
        self,
        build_estimator: Callable[[], MaskedEstimator],
        filtered_data: Field,
        seed: int,
        estimator: MaskedEstimator | None = None,
    ) -> None:
        self._build_estimator = build_estimator
        self._filtered_data = filtered_data
        self._seed = seed
        self._local_estimator = estimator

    def __reduce__(self) -> tuple[object, ...]:
        """Omit the estimator and the cached properties, which each worker rebuilds."""
        return BiasSimulator, (self._build_estimator, self._filtered_data, self._seed)

    @cached_property
    def _estimator(self) -> MaskedEstimator:
        return self._local_estimator or self._build_estimator()

    @cached_property
    def _survey_simulator(self) -> SurveySimulator:
        return SurveySimulator(self._estimator)

    @cached_property
    def _data_legs(self) -> list[Legs]:
        backend = self._estimator.grid.backend
        return [
            self._estimator.compute_legs(filtered.to_backend(backend)) for filtered in self._filtered_data
        ]

    def create_fft_plans(self) -> None:
        """Observe one realization, so that the FFT plans that the workers need exist in this process."""
        simulator = self._survey_simulator
        simulator.compute_masked_maps(simulator.draw_realizations(np.random.default_rng(0), 1))

    def _filter_realizations(self, realizations: Realizations) -> list[Field]:
        """Observe and filter ``realizations``, in chunks of the size that suits the device."""
        grid = self._estimator.grid
        filtered: list[Field] = []
        for chunk in grid.device.iter_chunks(realizations.phi.batch_shape[0], grid.shape):
            masked_maps = self._survey_simulator.compute_masked_maps(realizations.select_batch(chunk))
            filtered.extend(self._estimator.filter_maps(masked_maps))
        return filtered

    def _compute_shared_potential_legs(self, realizations: Realizations) -> Legs:
        """Return the legs of the second realization, lensed by the potential of the first."""
        relensed = realizations.select_batch(slice(1, 2))._replace(phi=realizations.phi[:1])
        (filtered,) = self._filter_realizations(relensed)
        return self._estimator.compute_legs(filtered)

    def __call__(self, set_index: int, mean_fields: np.ndarray | None) -> SetStatistics:
        """Simulate one set.

        Args:
            set_index: The index of the set.
            mean_fields: Two independent estimates of the mean field. If None, the set belongs to the initial
                stage that makes those estimates, and the result has only ``mean_field``.

        Returns:
            For each simulation, its ``auto`` spectrum, its ``realized_n0`` and the ``powers`` of its filtered
            maps. As means over the set: the ``mean_field``, the spectrum of the ``truth``, the ``cross``
            spectrum with it, the Monte Carlo ``n0``, ``n1``, and each dataset's term of RDN0, ``with_data``.
        """
        estimator = self._estimator
        bins = estimator.bins
        is_initial_stage = mean_fields is None
        rng = make_rng(Stream.QUADRATIC_ESTIMATOR, self._seed, int(is_initial_stage), set_index)
        realizations = self._survey_simulator.draw_realizations(rng, SIMULATIONS_PER_SET)
        filtered = self._filter_realizations(realizations)
        legs = [estimator.compute_legs(maps) for maps in filtered]
        modes = np.array([estimator.reconstruct_modes(simulation) for simulation in legs])
        if mean_fields is None:
            return {"mean_field": modes.mean(axis=0)}

        shared_potential_legs = self._compute_shared_potential_legs(realizations)
        shared_potential_spectrum = compute_pair_spectrum(estimator, legs[0], shared_potential_legs)
        independent_spectra = compute_independent_spectra(estimator, legs)
        true_modes = self._survey_simulator.compute_masked_kappa(realizations.phi)[:, None]
        return {
            "mean_field": modes.mean(axis=0),
            "auto": bins.compute_spectrum(*subtract_mean_fields(modes, mean_fields)),
            "realized_n0": np.array([estimator.compute_realized_n0(maps) for maps in filtered]),
            "powers": estimator.compute_total_powers(stack(filtered)),
            "cross": bins.compute_spectrum(modes - mean_fields.mean(axis=0), true_modes).mean(axis=0),
            "truth": bins.compute_spectrum(true_modes).mean(axis=0),
            "n0": compute_mc_n0(independent_spectra),
            "n1": compute_n1(shared_potential_spectrum, independent_spectra[0]),
            "with_data": np.array(
                [compute_rdn0_data_term(estimator, data, legs) for data in self._data_legs]
            ),
        }
