import numpy as np
import pytest

import fieldlens as fl
from fieldlens.expressions import Program
from fieldlens.inference.mcmc.settings import SAMPLERS_BY_METHOD
from fieldlens.lensing import Schedule
from tests.surveys import build_small_posterior, with_simulated_data


def initialize_chain(posterior, method="auto", mixing=None):
    """Return the target of a sampler, an initial state, and the flow schedules at that state."""
    sampler = SAMPLERS_BY_METHOD[method](posterior, mixing=mixing)
    state = sampler.initialize_state(np.random.default_rng(0))
    return sampler.target, state, sampler.target.flows.plan_schedules(state.position)


@pytest.mark.parametrize("method", SAMPLERS_BY_METHOD)
def test_mixed_gradient_matches_finite_differences(method, rng, backend):
    model = build_small_posterior((10, 9), ("A_phi", "P_cal", "psi_pol_deg"), backend=backend)
    posterior, _ = with_simulated_data(model, 1)
    target, state, schedules = initialize_chain(posterior, method)
    names = target.field_names + target.parameter_names
    point = target.evaluate(state.position, schedules, names)
    step = 1e-5
    for name in names:
        direction = state.mass.compute_velocity(state.mass.draw_momentum(state.position, [name], rng))
        forward = target.evaluate(state.position + step * direction, schedules).log_density
        backward = target.evaluate(state.position - step * direction, schedules).log_density
        expected = float(direction.dot(point.gradient))
        assert float(forward - backward) / (2 * step) == pytest.approx(expected, rel=1e-5)


def test_mixed_gradient_costs_four_flows():
    target, state, schedules = initialize_chain(build_small_posterior((10, 9)))
    with fl.count_operations() as counts:
        target.evaluate(state.position, schedules, target.field_names + target.parameter_names)
    assert counts["flow"] == 4


def test_mixed_density_equals_posterior_times_jacobian():
    """Compares two values of A_phi, with log det G of Eq. 25 computed explicitly."""
    posterior, _ = with_simulated_data(build_small_posterior((10, 9)), 1)
    grid = posterior.latents["phi"].space.grid
    mixing = fl.Mixing(potential_noise=fl.fourier_filter(grid, 1e-11), smooth=False)
    target, state, schedules = initialize_chain(posterior, "paper", mixing)
    differences = []
    for coordinate in (-1.5, -0.5):
        point = target.evaluate(state.position.with_blocks({"A_phi'": np.array(coordinate)}), schedules)
        amplitude = point.values["A_phi"]
        variances = posterior.terms["phi"].cov.given({"A_phi": amplitude}).diagonal.array.real
        log_det_g = (
            np.sum(np.log1p(2e-11 / np.where(variances > 0, variances, np.inf)) * grid.mode_weights) / 2
        )
        expected = target.posterior.logpdf(**point.values) - log_det_g + np.log(amplitude * (3 - amplitude))
        # The mixed field also has white modes in the null space of the prior covariance of f.
        unlensed = fl.LenseFlow(point.values["phi"], 1e-10).inv @ state.position["f'"]
        null_modes = unlensed - posterior.terms["f"].cov.power(0) @ unlensed
        null_chi_squared = fl.dot(null_modes, null_modes) / (2 * fl.pixel_variance(12, grid))
        differences.append(point.log_density - expected + null_chi_squared / 2)
    assert differences[0] == pytest.approx(differences[1], abs=1e-3)


@pytest.mark.parametrize("method", SAMPLERS_BY_METHOD)
def test_mixing_flow_preserves_volume_on_260_pixel_grid(method):
    target, state, schedules = initialize_chain(build_small_posterior((260, 260), noise=5.8), method)
    flows = target.flows.flows_by_schedule_name
    (name,) = [name for name, flow in flows.items() if flow.inverted]
    inverse_flow = flows[name]
    (derivatives,) = Program(inverse_flow.potential_derivatives).evaluate(state.position)
    exact_flow = type(inverse_flow)(derivatives.phi, tolerance=1e-10)
    probes = fl.Space(derivatives.phi.grid, 2).white_noise(0, (2,))

    def estimate_log_determinant(schedule):
        """The exact flow has determinant 1, so this is tr log(1 + E), with E the error of a round trip."""
        scheduled_flow = inverse_flow.replace(potential_derivatives=derivatives, fixed_schedule=schedule)
        error = exact_flow @ (scheduled_flow @ probes) - probes
        return abs(fl.dot(probes, error)).max() + fl.dot(error, error).max() / 2

    assert estimate_log_determinant(schedules[name]) < 0.1
    truncated_steps = [
        step._replace(term_count=step.term_count // 4 * 2, tail_weights=()) for step in schedules[name].steps
    ]
    assert estimate_log_determinant(Schedule(tuple(truncated_steps))) > 0.1
