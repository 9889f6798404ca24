import pytest

import fieldlens as fl
from fieldlens.inference.mixed_space.lensing_tolerance import adapt_lensing_tolerance
from fieldlens.lensing import FrozenFlows
from tests.surveys import build_small_posterior, with_simulated_data


def freeze_data_flows(posterior):
    return FrozenFlows([adapt_lensing_tolerance(posterior).terms["d"].mean])


@pytest.mark.parametrize(
    ("noise", "pixel_arcmin"), [(5.8, 3.0), (1.0, 3.0), (1.0, 1.5), (0.5, 3.0), (2.0, 7.0), (20.0, 3.0)]
)
def test_flow_error_at_adapted_tolerance_adds_under_0_2_to_chi_squared(noise, pixel_arcmin):
    model = build_small_posterior((256, 256), noise=noise, pixel_arcmin=pixel_arcmin)
    posterior, truth = with_simulated_data(model, 1)
    flows = freeze_data_flows(posterior)
    ((schedule_name, flow),) = flows.flows_by_schedule_name.items()
    (mean,) = flows.expressions
    actual = fl.evaluate(mean, **truth, **flows.plan_schedules(truth))
    expected = fl.evaluate(mean, **truth, **{schedule_name: fl.LenseFlow(truth["phi"], 1e-8).schedule})
    assert fl.dot(actual - expected, actual - expected) < 0.2 * fl.pixel_variance(noise, flow.grid)


@pytest.mark.parametrize(
    ("tolerance", "offset", "expected_tolerance"), [(None, 0, 0.03), (1e-4, 0, 1e-4), (None, 100, 1e-4)]
)
def test_only_default_tolerance_of_zero_mean_field_is_adapted(tolerance, offset, expected_tolerance):
    grid = fl.Grid(8, 3.0)
    cmb_field = fl.Latent("f", grid)
    phi = fl.Latent("phi", grid)
    data = fl.Observed("d", fl.Space(grid).zeros())
    posterior = fl.Posterior(
        fl.Normal(cmb_field, cov=1.0),
        fl.Normal(phi, cov=1e-14),
        fl.Normal(data, mean=fl.LenseFlow(phi, tolerance) @ (offset + cmb_field), cov=1.0),
    )
    (flow,) = freeze_data_flows(posterior).flows_by_schedule_name.values()
    assert flow.tolerance == expected_tolerance
