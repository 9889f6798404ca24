import numpy as np
import pytest

import fieldlens as fl
from tests.surveys import build_small_posterior, with_simulated_data

pytestmark = pytest.mark.filterwarnings("ignore::fieldlens.ConvergenceWarning")


def compute_derived(draw):
    return {"kappa": fl.kappa(draw["phi"]), "phi": draw["phi"], "doubled_amplitude": 2 * draw["A_phi"]}


def test_quantities_derived_after_resuming_match_stored_field_samples(tmp_path):
    posterior, _ = with_simulated_data(build_small_posterior((8, 10)), 0)
    grid = posterior.latents["phi"].space.grid
    options = {
        "chains": 2,
        "warmup": 4,
        "thin": 1,
        "seed": 0,
        "out": tmp_path,
        "workers": fl.Workers(),
        "progress": False,
    }
    fl.sample(posterior, steps=3, **options)
    fl.sample(posterior, steps=6, derived=compute_derived, **options)
    chain = fl.sample(posterior, steps=10, derived=compute_derived, **options)

    kappa_draws = fl.kappa(fl.Map(chain["posterior_fields"]["phi"].values[:, 3:], grid)).to(fl.Map).array
    mean, sd = fl.posterior_maps(chain, "kappa", grid)
    np.testing.assert_allclose(mean.array, kappa_draws.mean(axis=(0, 1)), atol=1e-10)
    np.testing.assert_allclose(sd.array, kappa_draws.std(axis=(0, 1)), atol=1e-10)
    np.testing.assert_allclose(chain["posterior_mean"]["phi"], chain["posterior_fields"]["phi"].mean("draw"))

    expected_amplitudes = 2 * chain["posterior"]["A_phi"].values
    expected_amplitudes[:, :3] = np.nan
    np.testing.assert_array_equal(chain["sample_stats"]["doubled_amplitude"], expected_amplitudes)

    difference = fl.Map(kappa_draws[0].mean(axis=0) - kappa_draws[1].mean(axis=0), grid)
    spectra = fl.half_chain_spectra(chain, "kappa", fl.Map(np.ones(grid.shape), grid), 3)
    np.testing.assert_allclose(spectra["difference"].cl, fl.power_spectrum(difference, bins=3).cl, 1e-6)
