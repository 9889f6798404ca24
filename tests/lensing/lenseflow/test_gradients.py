import numpy as np
import pytest

import fieldlens as fl
from fieldlens.backends.cpu import CpuBackend
from fieldlens.lensing import FrozenFlows
from tests.lensing.directions import DIRECTIONS, parametrize_direction
from tests.lensing.gradient_checks import assert_gradients_match_finite_differences
from tests.lensing.potentials import draw_white_phi

GRID = fl.Grid((10, 9), (3.0, -2.0), "float64")


@pytest.fixture(params=["derivatives", "terms", "states"])
def forced_tape_mode(request, monkeypatch):
    monkeypatch.setattr(
        "fieldlens.lensing.lenseflow.operator._choose_tape_mode", lambda *sizes: request.param
    )


def build_projection(with_direction, weights, tolerance):
    """Build the inner product of ``weights`` with the symbol f lensed by the symbol phi."""
    f = fl.Latent("f", GRID, weights.spin)
    phi = fl.Latent("phi", GRID)
    return fl.dot(weights, with_direction(fl.LenseFlow(phi, tolerance)) @ f)


@parametrize_direction
@pytest.mark.usefixtures("forced_tape_mode")
@pytest.mark.parametrize("spin", [0, 2, (0, 2)], ids=str)
def test_lenseflow_gradients_match_finite_differences(spin, with_direction):
    weights, f = fl.Space(GRID, spin).white_noise(1, (2,))
    values = {"f": f, "phi": draw_white_phi(GRID, 0.25)}
    assert_gradients_match_finite_differences(build_projection(with_direction, weights, 1e-12), values)


@parametrize_direction
@pytest.mark.usefixtures("forced_tape_mode")
def test_gradients_are_exact_for_truncated_multistep_flow(with_direction):
    weights, f = fl.Space(GRID, 2).white_noise(1, (2,))
    values = {"f": f, "phi": draw_white_phi(GRID, -0.95)}
    frozen = FrozenFlows([build_projection(with_direction, weights, 0.1)])
    schedules = frozen.plan_schedules(values, with_margin=False)
    (schedule,) = schedules.values()
    assert len(schedule.steps) > 1
    assert_gradients_match_finite_differences(frozen.expressions[0], values, **schedules)


@parametrize_direction
@pytest.mark.parametrize(
    ("phi_batch", "f_batch", "weights_batch"),
    [((2,), (), ()), ((), (2,), ()), ((2,), (2,), ()), ((), (), (2,))],
    ids=str,
)
def test_batched_gradients_match_separate_gradients(phi_batch, f_batch, weights_batch, with_direction):
    space = fl.Space(GRID, (0, 2))
    phi = draw_white_phi(GRID, 0.4)
    if phi_batch:
        phi = phi * np.array([1, -0.5])
    f = space.white_noise(1, f_batch)
    weights = space.white_noise(2, weights_batch)
    batched_gradients = fl.gradient(build_projection(with_direction, weights, 1e-11), f=f, phi=phi)

    def select_element(field, index):
        return (field * np.ones(2))[index]

    for index in range(2):
        projection = build_projection(with_direction, select_element(weights, index), 1e-11)
        gradients = fl.gradient(projection, f=select_element(f, index), phi=select_element(phi, index))
        for name, expected in gradients.items():
            error = select_element(batched_gradients[name], index) - expected
            assert fl.dot(error, error) < 1e-16 * fl.dot(expected, expected)


def test_gradient_costs_two_flows_with_stored_terms_and_three_with_recomputation(monkeypatch):
    weights, f = fl.Space(GRID, 2).white_noise(1, (2,))
    phi = draw_white_phi(GRID, 0.25)
    projection = build_projection(DIRECTIONS["forward"], weights, 1e-4)
    with fl.count_operations() as stored_counts:
        fl.gradient(projection, f=f, phi=phi)
    monkeypatch.setattr(CpuBackend, "max_tape_bytes", 0)
    with fl.count_operations() as recomputed_counts:
        fl.gradient(projection, f=f, phi=phi)
    term_count = fl.LenseFlow(phi).schedule.term_count
    assert stored_counts["term"] == 2 * term_count
    assert recomputed_counts["term"] == 3 * term_count
