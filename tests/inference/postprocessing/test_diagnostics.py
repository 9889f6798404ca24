import numpy as np

from fieldlens.inference.postprocessing.diagnostics import summarize_draws


def test_ess_is_zero_if_one_chain_is_constant(rng):
    assert summarize_draws(np.stack([np.ones(100), rng.normal(size=100)])).ess == 0
