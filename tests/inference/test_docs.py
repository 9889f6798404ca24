import numpy as np
import pytest

import fieldlens as fl
from tests.doc_examples import run_examples


def test_map_page_example_returns_four_realizations_and_a_finite_convergence():
    namespace = run_examples("docs/map.md")
    assert namespace["realizations"].batch_shape == (4,)
    assert np.isfinite(namespace["convergence"].array).all()


def test_mcmc_page_examples_reach_the_requested_ess():
    assert run_examples("docs/mcmc.md")["estimate"].ess >= 30


def test_forecasts_page_example_gives_a_smaller_error_for_map_than_for_qe():
    with fl.using_threads(1):
        namespace = run_examples("docs/forecasts.md")
    assert namespace["map_forecast"].sd < namespace["qe_forecast"].sd


@pytest.mark.long
def test_muse_page_example_recovers_the_bandpowers():
    result = run_examples("docs/muse.md")["result"]
    assert np.all(abs(result.mean["A_EE"] - 1) < 3 * result.sd["A_EE"])


@pytest.mark.long
def test_delensing_page_example_returns_a_nonzero_template():
    assert run_examples("docs/delensing.md")["template"].array.std() > 0
