import subprocess
import sys

import numpy as np
import pytest

import fieldlens as fl
from fieldlens.inference.mcmc.adaptive_hmc import AdaptiveHmcSampler
from fieldlens.inference.mcmc.hmc import TWO_STAGE, integrate_trajectory
from tests.devices.test_agreement import build_general_posterior, build_operands
from tests.surveys import build_small_posterior, with_simulated_data

POSTERIOR_BUILDERS = {
    "survey": lambda backend: with_simulated_data(
        build_small_posterior((8, 10), ("A_phi", "P_cal", "psi_pol_deg"), "float32", backend=backend), 1
    )[0],
    "general": lambda backend: build_general_posterior(build_operands((8, 8), "float32", backend)),
}


@pytest.mark.parametrize("model", POSTERIOR_BUILDERS)
def test_hmc_trajectory_makes_no_transfer(model, cuda, rng):
    sampler = AdaptiveHmcSampler(POSTERIOR_BUILDERS[model](cuda), chain_batch_shape=(3,))
    target = sampler.target
    state = sampler.initialize_state(rng)
    schedules = target.flows.plan_schedules(state.position)
    active_names = target.field_names + target.parameter_names

    def evaluate_target(position):
        return target.evaluate(position, schedules, active_names)

    def run_trajectory():
        momentum = state.mass.draw_momentum(state.position, active_names, rng)
        return integrate_trajectory(
            evaluate_target,
            evaluate_target(state.position),
            momentum,
            state.mass,
            TWO_STAGE,
            state.step_size / 1e3,
            2,
        )

    run_trajectory()  # constant tables are copied to the device on first use
    with fl.forbid_transfers(), fl.count_operations() as counts:
        _, energy_error = run_trajectory()
    assert counts["flow"] >= 10
    assert abs(target.device.to_host(energy_error)).max() < 1


def test_flow_with_planned_schedule_makes_no_transfer(cuda):
    x = build_operands((8, 8), "float32", cuda)
    flow = fl.LenseFlow(x.phi[0])
    expected = flow.inv @ (flow.H @ x.tp)
    with fl.forbid_transfers():
        actual = flow.inv @ (flow.H @ x.tp)
    np.testing.assert_array_equal(*(field.to_backend("cpu").array for field in (actual, expected)))


def test_forbid_transfers_rejects_copies_in_both_directions(cuda):
    host_field = fl.Space(fl.Grid(8, 3.0)).zeros()
    device_field = host_field.to_backend(cuda)
    with fl.forbid_transfers():
        with pytest.raises(fl.TransferError, match="to the GPU"):
            host_field.to_backend(cuda)
        with pytest.raises(fl.TransferError, match="from the GPU"):
            device_field.to_backend("cpu")


@pytest.mark.parametrize(
    "combine_with_numpy", [np.asarray, lambda a: a + np.ones(8), lambda a: np.where(np.ones(8, bool), a, 0)]
)
def test_device_array_cannot_be_combined_with_numpy_array(combine_with_numpy, cuda):
    with pytest.raises((TypeError, ValueError)):
        combine_with_numpy(fl.Space(fl.Grid(8, 3.0, backend=cuda)).zeros().array)


NO_GPU_SETUP = """
import sys, types
def fail():
    raise OSError("cudaErrorNoDevice")
runtime = types.SimpleNamespace(memGetInfo=fail, CUDARuntimeError=OSError)
sys.modules["cupy"] = types.SimpleNamespace(cuda=types.SimpleNamespace(runtime=runtime))
"""


@pytest.mark.parametrize(
    ("setup", "expected_message"),
    [("import sys; sys.modules['cupy'] = None", "needs CuPy"), (NO_GPU_SETUP, "found no GPU")],
)
def test_cuda_backend_raises_without_cupy_or_gpu(setup, expected_message):
    script = f"{setup}\nimport fieldlens as fl\nfl.Grid(8, 3.0, backend='cuda')"
    stderr = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert f"InputError: the cuda backend {expected_message}" in stderr
