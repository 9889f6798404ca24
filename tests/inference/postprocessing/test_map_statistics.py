import numpy as np
import pytest

import fieldlens as fl
from fieldlens.inference.postprocessing.map_statistics import collect_map_series, extract_large_scale_modes


def test_large_scale_modes_of_wide_map_span_lowest_multipole_to_250():
    grid = fl.Grid(128, 10.0)
    ell = extract_large_scale_modes(fl.Fourier(grid.ell + 0j, grid))[:12]
    assert ell[0] == pytest.approx(grid.ell[0, 1])
    assert 200 < ell.max() <= 250


@pytest.mark.parametrize(("missing_count", "expected_count"), [(0, 25), (50, 25), (51, 1)])
def test_map_series_include_modes_only_if_half_of_draws_have_them(rng, missing_count, expected_count):
    posterior = fl.Posterior(fl.Normal(fl.Latent("x", fl.Grid(8, 4.0)), cov=1.0))
    statistics = {"power_x": rng.random((2, 100)), "modes_x": rng.normal(size=(2, 100, 24))}
    statistics["modes_x"][1, :missing_count] = np.nan
    series = collect_map_series(statistics, posterior)
    assert len(series) == expected_count
    assert all(np.isfinite(values).all() for values in series.values())
