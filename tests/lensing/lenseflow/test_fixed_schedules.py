import numpy as np
import pytest

import fieldlens as fl
from fieldlens.expressions import Program
from fieldlens.lensing import FrozenFlows
from tests.lensing.directions import parametrize_direction
from tests.lensing.potentials import draw_white_phi, make_gaussian_phi, make_sinusoid_phi

GRID = fl.Grid((12, 10), 3.0, "float64")
PHI = fl.Latent("phi", GRID)
FIELD = fl.Space(GRID, 2).white_noise(1)


@parametrize_direction
@pytest.mark.parametrize(
    "invalid_phi",
    [make_sinusoid_phi(GRID, 1.2), make_gaussian_phi(GRID, 3, 1.5), draw_white_phi(GRID, 0.3) * np.nan],
    ids=["caustic", "caustic along both axes", "NaN"],
)
def test_fixed_schedule_returns_nan_only_for_invalid_batch_element(invalid_phi, with_direction):
    valid_phi = draw_white_phi(GRID, 0.3)
    frozen = FrozenFlows([fl.dot(FIELD, with_direction(fl.LenseFlow(PHI)) @ FIELD)])
    program = Program(*frozen.expressions)
    schedules = frozen.plan_schedules({"phi": valid_phi})

    def compute_value_and_derivative(phi):
        (value,), pull_back = program.linearize({"phi": phi} | schedules, ["phi"])
        return value, fl.dot(pull_back(1.0)["phi"], valid_phi)

    expected_value, expected_derivative = compute_value_and_derivative(valid_phi)
    values, derivatives = compute_value_and_derivative(fl.stack([valid_phi, invalid_phi, valid_phi]))
    np.testing.assert_allclose(values, [expected_value, np.nan, expected_value], rtol=1e-12)
    np.testing.assert_allclose(derivatives, [expected_derivative, np.nan, expected_derivative], rtol=1e-10)


@parametrize_direction
def test_fixed_schedule_term_count_is_independent_of_potential(with_direction):
    frozen = FrozenFlows([with_direction(fl.LenseFlow(PHI)) @ FIELD])
    schedules = frozen.plan_schedules({"phi": draw_white_phi(GRID, 0.4)})
    (schedule,) = schedules.values()
    for curvature in (0.01, 0.45):
        with fl.count_operations() as counts:
            fl.evaluate(frozen.expressions[0], phi=draw_white_phi(GRID, curvature), **schedules)
        assert counts["term"] == schedule.term_count


def test_flow_shares_schedule_with_adjoint_but_not_with_inverse():
    flow = fl.LenseFlow(PHI)
    phi = draw_white_phi(GRID, 0.4)
    frozen = FrozenFlows([flow @ FIELD, flow.H @ FIELD, flow.inv @ FIELD])
    schedules = frozen.plan_schedules({"phi": phi}, with_margin=False)
    assert list(schedules.values()) == [fl.LenseFlow(phi).schedule, fl.LenseFlow(phi).inv.schedule]


def test_plan_schedules_applies_margin_unless_it_creates_caustic():
    frozen = FrozenFlows([fl.LenseFlow(PHI) @ FIELD])
    for curvature, planned_curvature in [(0.55, 0.55 * 1.1), (0.95, 0.95)]:
        (schedule,) = frozen.plan_schedules({"phi": make_sinusoid_phi(GRID, curvature)}).values()
        flow = fl.LenseFlow(make_sinusoid_phi(GRID, planned_curvature))
        expected_schedule = flow.plan_schedule(flow.potential_derivatives, measure=True)
        for actual, expected in zip(schedule.steps, expected_schedule.steps, strict=True):
            assert (actual.h, *actual.weights) == pytest.approx((expected.h, *expected.weights))


def test_extend_schedules_replans_only_above_max_growth_ratio():
    frozen = FrozenFlows([fl.LenseFlow(PHI) @ FIELD])
    phi = make_sinusoid_phi(GRID, 0.2)
    schedules = frozen.plan_schedules({"phi": phi})
    for factor in (0.1, 1.2):
        assert frozen.extend_schedules({"phi": factor * phi}, schedules) == schedules
    extended = frozen.extend_schedules({"phi": 2 * phi}, schedules)
    assert extended == frozen.plan_schedules({"phi": 2 * phi})
    assert extended != schedules


def test_plan_schedules_rejects_potential_with_caustic():
    with pytest.raises(fl.LensError, match="Jacobian is singular"):
        FrozenFlows([fl.LenseFlow(PHI) @ FIELD]).plan_schedules({"phi": make_sinusoid_phi(GRID, 1.2)})
