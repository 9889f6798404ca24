import numpy as np
from astropy.io import fits

import fieldlens as fl

GRID = fl.Grid((16, 18), (3.0, -3.0))


def test_read_stack_converts_unit_and_convention_and_drops_temperature(tmp_path, rng):
    stack = fl.Space(GRID, (0, 2)).white_noise(rng, (4,))
    fl.write_stack(tmp_path / "stack.fits", stack, "mK")
    fits.setval(tmp_path / "stack.fits", "POLCCONV", value="IAU")
    fits.setval(tmp_path / "stack.fits", "CTYPE4", value="SIM")
    np.testing.assert_allclose(
        fl.read_stack(tmp_path / "stack.fits").array, stack["P"].array * [[[1]], [[-1]]], 1e-6
    )
