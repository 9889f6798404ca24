import pytest

import fieldlens as fl
from tests.doc_examples import run_examples


@pytest.mark.filterwarnings("ignore::fieldlens.ConvergenceWarning")
def test_surveys_page_examples_recover_the_polarization_angle():
    angle = fl.summarize(run_examples("docs/surveys.md")["chain"])["psi_pol_deg"]
    assert abs(angle.mean - 1) < 3 * angle.sd < 2


@pytest.mark.long
def test_multi_frequency_page_example_builds_a_posterior_of_both_channels():
    posterior = run_examples("docs/multi-frequency.md")["posterior"]
    assert set(posterior.observed) == {"d", "d_T"}
    assert set(posterior.parameters) == {"A_phi", "A_EE"}
