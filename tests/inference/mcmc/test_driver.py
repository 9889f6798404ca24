import subprocess
import sys

import numpy as np
import pytest

import fieldlens as fl
from tests.surveys import build_small_posterior, with_simulated_data

pytestmark = pytest.mark.filterwarnings("ignore::fieldlens.ConvergenceWarning")

CUSTOM_OPERATOR_SCRIPT = """
import fieldlens as fl

class Doubling(fl.Operator):
    self_adjoint = True
    def apply(self, field):
        return 2 * field

grid = fl.Grid(4, 3.0)
field = fl.Latent("x", grid)
data = fl.Observed("d", fl.Space(grid).white_noise(0))
posterior = fl.Posterior(fl.Normal(field, cov=1.0), fl.Normal(data, mean=Doubling() @ field, cov=1.0))
fl.set_threads(2)
print(fl.sample(posterior, steps=4, warmup=2, progress=False)["sample_stats"]["lp"].shape)
"""


@pytest.fixture(scope="module")
def posterior():
    return with_simulated_data(build_small_posterior((8, 8), dtype="float32"), 1)[0]


def sample_log_densities(posterior, **options):
    defaults = {"chains": 2, "steps": 3, "warmup": 2, "seed": 5, "progress": False}
    return fl.sample(posterior, **defaults | options)["sample_stats"]["lp"].values


def test_seed_reproduces_distinct_chains_at_any_core_count(posterior):
    global_rng_state = np.random.get_state()[1].copy()  # noqa: NPY002
    with fl.using_threads(2):
        parallel = sample_log_densities(posterior)
    with fl.using_threads(1):
        serial = sample_log_densities(posterior)
        reseeded = sample_log_densities(posterior, seed=6)
    np.testing.assert_array_equal(parallel, serial)
    assert not np.any(serial[0] == serial[1])
    assert not np.any(serial == reseeded)
    np.testing.assert_array_equal(np.random.get_state()[1], global_rng_state)  # noqa: NPY002


def test_shorter_chain_is_prefix_of_longer_chain(posterior):
    longer = sample_log_densities(posterior, chains=1, steps=6)
    np.testing.assert_array_equal(longer[:, :3], sample_log_densities(posterior, chains=1))


def test_sample_continues_until_arviz_ess_reaches_target(posterior):
    import arviz

    chain = fl.sample(posterior, chains=1, ess=60, warmup=20, seed=1, progress=False)
    assert chain.attrs["converged"]
    assert float(arviz.ess(chain["posterior"].to_dataset())["A_phi"]) >= 60
    assert chain["posterior_mean"]["f"].shape == (1, 2, 8, 8)


def test_chain_of_30_draws_warns_and_is_marked_unconverged(posterior):
    with pytest.warns(fl.ConvergenceWarning, match="not converged: .* at least 50 draws per chain; got 30"):
        chain = fl.sample(posterior, chains=1, steps=30, warmup=10, seed=1, progress=False)
    assert not chain.attrs["converged"]


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"chains": 0}, "chains must be an integer"),
        ({"ess": 2.5}, "ess must be an integer"),
        ({"ess": 10, "steps": 10}, "not both"),
        ({"seed": -1}, "seed must be"),
        ({"method": "nuts"}, "auto, paper"),
        ({"thin": 2}, "thin=2 requires out"),
    ],
)
def test_sample_rejects_invalid_argument_by_name(posterior, options, expected_message):
    with pytest.raises(fl.InputError, match=expected_message):
        fl.sample(posterior, **options)


def test_script_with_custom_operator_and_no_main_guard_runs_on_workers(tmp_path):
    script_path = tmp_path / "script.py"
    script_path.write_text(CUSTOM_OPERATOR_SCRIPT)
    result = subprocess.run([sys.executable, script_path], capture_output=True, text=True, timeout=120)
    assert result.stdout.strip() == "(2, 4)", result.stderr
