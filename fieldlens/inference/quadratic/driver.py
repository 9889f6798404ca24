"""``quadratic_spectra``: from masked maps to debiased bandpowers (section 4.2 of Millea et al. 2021)."""

import math
from collections.abc import Collection, Iterator, Mapping, MutableMapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fieldlens.argument_checks import require_number_or_none
from fieldlens.backends import FftPlans, export_plans
from fieldlens.errors import InputError
from fieldlens.fields import Field, stack
from fieldlens.inference.quadratic.bias_simulations import SIMULATIONS_PER_SET, BiasSimulator, SetStatistics
from fieldlens.inference.quadratic.debiasing import DebiasingInputs, debias_spectra
from fieldlens.inference.quadratic.jackknife import JackknifeAccumulator
from fieldlens.inference.quadratic.masked_estimator import MaskedEstimator
from fieldlens.inference.quadratic.mean_field import average_mean_field_halves
from fieldlens.inference.quadratic.result import QuadraticSpectrum
from fieldlens.instrument import Survey
from fieldlens.instrument.survey import SurveyMaps
from fieldlens.io.paths import PathLike, as_path
from fieldlens.runtime import Workers
from fieldlens.runtime.array_store import ArrayStore
from fieldlens.runtime.fingerprint import Tolerance, verify_fingerprint
from fieldlens.runtime.task_runner import TaskRunner, open_task_runner

DEFAULT_SIMULATIONS = 1000
MIN_SIMULATIONS = 60
MAX_SIMULATIONS = 100_000
INSTRUMENT_PARAMETERS = ("P_cal", "psi_pol_deg", "beta", "A_f", "A_fg")
_MIN_SIMULATIONS_PER_BIN = 3
_MEAN_FIELD_SET_COUNT = 8  # the initial sets, whose mean field is subtracted from the other simulations
_FINGERPRINT_TOLERANCE = Tolerance(relative=3e-3)


def count_simulation_sets(simulations: int | None, seed: int | None, bin_count: int = 1) -> int:
    """Validate the arguments, and return the number of sets that contain ``simulations``."""
    if simulations is None or seed is None:
        raise InputError(f"simulations and seed must be integers; got {simulations} and {seed}")
    require_number_or_none("simulations", simulations, MIN_SIMULATIONS, MAX_SIMULATIONS)
    require_number_or_none("seed", seed, 0)
    minimum = _MIN_SIMULATIONS_PER_BIN * bin_count
    if simulations < minimum:
        raise InputError(
            f"the covariance of {bin_count} bins needs at least {minimum} simulations; got {simulations}"
        )
    return math.ceil(simulations / SIMULATIONS_PER_SET)


def _build_estimator(
    survey: Survey,
    backend: str,
    values: Mapping[str, Any],
    pairs: str | Collection[str] | None,
    edges: ArrayLike | None,
) -> MaskedEstimator:
    """Build the estimator in a worker, which receives ``survey`` on the host."""
    return MaskedEstimator(survey.to_backend(backend), values, pairs, edges)


def _verify_inputs(
    store: MutableMapping[str, SetStatistics], subject: str, spectra: np.ndarray, seed: int
) -> None:
    """Require that stored RDN0 terms belong to the maps whose reconstructions have these ``spectra``."""
    current = {"spectra": spectra, "seed": np.array(str(seed))}
    verify_fingerprint(
        store.setdefault("inputs", current),
        current,
        subject,
        tolerances={"spectra": _FINGERPRINT_TOLERANCE},
        descriptions={"spectra": "the maps, survey, pairs or bins"},
    )


def _run_simulations(
    runner: TaskRunner[SetStatistics], simulator: BiasSimulator, set_count: int, fft_plans: FftPlans
) -> JackknifeAccumulator:
    """Run the initial sets for a mean field, and then the ``set_count`` sets that estimate the biases."""

    def run_stage(
        stage: str, count: int, mean_fields: np.ndarray | None
    ) -> Iterator[tuple[int, SetStatistics]]:
        indices = {f"{stage}-{index:05}": index for index in range(count)}
        tasks = {name: (index, mean_fields) for name, index in indices.items()}
        results = runner.run_tasks(simulator, tasks, fft_plans=fft_plans, progress_step=SIMULATIONS_PER_SET)
        return ((indices[name], statistics) for name, statistics in results)

    initial_sets = dict(run_stage("first", _MEAN_FIELD_SET_COUNT, None))
    halves = average_mean_field_halves([initial_sets[index]["mean_field"] for index in sorted(initial_sets)])
    accumulator = JackknifeAccumulator()
    for set_index, statistics in run_stage("set", set_count, halves):
        accumulator.add_set(set_index, statistics)
    return accumulator


def quadratic_spectra(
    survey: Survey,
    masked_maps: Sequence[SurveyMaps] | Field,
    *,
    pairs: str | Collection[str] | None = None,
    bins: ArrayLike | None = None,
    simulations: int = DEFAULT_SIMULATIONS,
    seed: int = 0,
    workers: Workers | None = None,
    out: PathLike | None = None,
    progress: bool = True,
    **values: ArrayLike,
) -> list[QuadraticSpectrum]:
    """Estimate the convergence, its bandpowers and A_phi from masked maps with the quadratic estimator (QE).

    Simulations give the mean field, the realization-dependent N0 (RDN0), N1, the response and the covariance,
    as in section 4.2 of Millea et al. 2021. All datasets share them.

    Args:
        survey: The instrument and the theory. Its mask needs a border, as it does for the posterior.
        masked_maps: One element for each dataset, in uK: ``survey.masked(maps)``, or for several channels
            ``survey.mask_channels(maps)``. A field with a batch axis also serves as the list.
        pairs: The pairs to combine, as for ``QuadraticEstimator`` but not BB alone. The default is every pair
            that the maps have.
        bins: From 2 to 41 bin edges in L. By default there are up to ten bins across ``survey.a_phi_window``.
        simulations: The number of simulations, from 60 to 100,000 and at least 3 for each bin. It is rounded
            up to a multiple of ten. Eighty more give the mean field that is subtracted from these.
        seed: The seed of the simulations.
        workers: Where the simulations run; by default on each local core.
        out: A directory for the statistics of each set of ten simulations. The same call resumes from it, and
            a call with more ``simulations`` extends it.
        progress: Whether to show a progress bar.
        **values: Values of ``P_cal``, ``psi_pol_deg``, ``beta``, ``A_f`` and ``A_fg``, in place of their
            defaults.

    Returns:
        A ``QuadraticSpectrum`` for each dataset. It has ``A_phi`` with its ``sd`` and ``monte_carlo_error``;
        the fields ``kappa`` and ``filtered_kappa`` on ``survey.grid``; and the bandpowers ``lensing`` and
        ``curl``, whose ``values`` are raw spectra of the convergence, of shape ``(bin_count,)``.

    Raises:
        InputError: If an argument is invalid, a bin has no mode that can be reconstructed, or ``out``
            contains simulations for other maps or settings.
        ConvergenceError: If the inverse-variance filter does not converge.
    """
    if isinstance(masked_maps, Mapping) or (isinstance(masked_maps, Field) and not masked_maps.batch_shape):
        raise InputError(
            f"masked_maps must be a list, such as [survey.masked(maps)]; got a {type(masked_maps).__name__}"
        )
    for name in values:
        if name not in INSTRUMENT_PARAMETERS:
            raise InputError(
                f"quadratic_spectra takes values of {', '.join(INSTRUMENT_PARAMETERS)}; got {name}"
            )
    backend = survey.grid.backend
    resolved_values = survey.resolve_values(values)
    estimator = MaskedEstimator(survey, resolved_values, pairs, bins)
    set_count = count_simulation_sets(simulations, seed, len(estimator.bins.ell))
    filtered_data = stack([estimator.filter_maps(maps) for maps in masked_maps])
    modes = np.array([estimator.reconstruct_modes(estimator.compute_legs(maps)) for maps in filtered_data])
    store = None
    if out is not None:
        store = ArrayStore(as_path(out))
        subject = f"{as_path(out)}: the stored QE run"
        _verify_inputs(store, subject, estimator.bins.compute_spectrum(modes), seed)

    build_estimator = partial(
        _build_estimator, survey.to_backend("cpu"), backend, resolved_values, pairs, bins
    )
    simulator = BiasSimulator(build_estimator, filtered_data.to_backend("cpu"), seed, estimator)
    simulator.create_fft_plans()
    fft_plans = export_plans()
    with open_task_runner(
        "simulations",
        task_count=SIMULATIONS_PER_SET * (_MEAN_FIELD_SET_COUNT + set_count),
        store=store,
        workers=workers,
        max_workers=set_count,
        backend=backend,
        show_progress=progress,
    ) as runner:
        accumulator = _run_simulations(runner, simulator, set_count, fft_plans)
    inputs = DebiasingInputs(
        modes=modes,
        powers=estimator.compute_total_powers(filtered_data),
        components=estimator.components,
        bins=estimator.bins,
        window_normalization=estimator.window_normalization,
        initial_simulation_count=_MEAN_FIELD_SET_COUNT * SIMULATIONS_PER_SET,
        scattering_model=estimator.build_scattering_model(),
    )
    return debias_spectra(accumulator, inputs)
