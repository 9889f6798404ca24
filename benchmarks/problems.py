"""The simulated survey that the benchmarks share."""

from typing import Any

import numpy as np

import fieldlens as fl
from benchmarks.timing import Task
from fieldlens.inference.mcmc.adaptive_hmc import AdaptiveHmcSampler

DEFAULT_NOISE_LEVEL = 5.8  # uK arcmin
BEAM_FWHM_ARCMIN = 1.2
ELL_MIN = 300
ELL_MAX = 3000

BORDER_ARCMIN = 45
BORDER_APODIZATION_ARCMIN = 30
HOLE_RADIUS_ARCMIN = 8
HOLE_APODIZATION_ARCMIN = 9
HOLE_CUTOUT_HALF_WIDTH_ARCMIN = 20
SQUARE_DEGREES_PER_HOLE = 5


def build_survey_mask(grid: fl.Grid, is_apodized: bool = True) -> fl.Map:
    """Build a mask with a border and with point-source holes at seeded random positions."""
    pixel_arcmin = abs(grid.pixel_arcmin[0])
    y, x = pixel_arcmin * np.indices(grid.shape)

    def compute_edge_profile(distance: np.ndarray, apodization_width: float) -> np.ndarray:
        if not is_apodized:
            return (distance > 0).astype(float)
        return np.sin(np.pi / 2 * np.clip(distance / apodization_width, 0, 1)) ** 2

    def get_cutout_slice(centre_arcmin: float) -> slice:
        start = int((centre_arcmin - HOLE_CUTOUT_HALF_WIDTH_ARCMIN) / pixel_arcmin)
        stop = int((centre_arcmin + HOLE_CUTOUT_HALF_WIDTH_ARCMIN) / pixel_arcmin) + 1
        return slice(max(0, start), stop)

    weights = np.ones(grid.shape)
    for coordinate in (y, x):
        edge_distance = np.minimum(coordinate, coordinate.max() - coordinate)
        weights *= compute_edge_profile(edge_distance - BORDER_ARCMIN, BORDER_APODIZATION_ARCMIN)

    hole_count = round(grid.size * (pixel_arcmin / 60) ** 2 / SQUARE_DEGREES_PER_HOLE)
    hole_centres = np.random.default_rng(0).uniform(0, (y.max(), x.max()), (hole_count, 2))
    for centre_y, centre_x in hole_centres:
        cutout = get_cutout_slice(centre_y), get_cutout_slice(centre_x)
        radius = np.hypot(y[cutout] - centre_y, x[cutout] - centre_x)
        weights[cutout] *= compute_edge_profile(radius - HOLE_RADIUS_ARCMIN, HOLE_APODIZATION_ARCMIN)
    return fl.Map(weights, grid)


def build_survey(mask: fl.Map, noise_level: float = DEFAULT_NOISE_LEVEL, **options: Any) -> fl.Survey:
    """Build a survey with the benchmarks' beam and multipole range. ``options`` are passed to ``Survey``."""
    beam = fl.gaussian_beam(BEAM_FWHM_ARCMIN)
    return fl.Survey(mask, beam, noise_level, ELL_MIN, ELL_MAX, fl.fiducial_spectra(), **options)


def simulate_posterior(
    grid: fl.Grid, seed: int, noise_level: float = DEFAULT_NOISE_LEVEL, is_apodized: bool = True
) -> tuple[fl.Posterior, dict[str, Any]]:
    """Return the posterior of ``f``, ``phi`` and ``A_phi`` given one simulation, and that simulation."""
    survey = build_survey(build_survey_mask(grid, is_apodized), noise_level, oversample=1)
    model = survey.posterior(fl.Space(grid, 2).zeros())
    simulation = model.simulate(seed)
    return model.with_data(d=simulation["d"]), simulation


def build_mixed_gradient_task(
    posterior: fl.Posterior, seed: int, chain_batch_shape: tuple[int, ...] = ()
) -> Task:
    """Build a task that evaluates the default sampler's log density and full gradient at a prior draw."""
    sampler = AdaptiveHmcSampler(posterior, chain_batch_shape=chain_batch_shape)
    target = sampler.target
    position = sampler.initialize_state(np.random.default_rng(seed)).position
    schedules = target.flows.plan_schedules(position)
    initial_point = target.evaluate(position, schedules, target.field_names + target.parameter_names)
    evaluate = target.build_evaluator(initial_point, schedules)
    return lambda: evaluate(position)
