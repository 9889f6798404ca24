import numpy as np
import pytest
from astropy.io import fits

import fieldlens as fl
from fieldlens.errors import MissingOptionError

GRID = fl.Grid((16, 18), (3.0, -3.0))


def test_transfer_function_that_appears_centred_requires_the_centred_option(tmp_path):
    path = tmp_path / "transfer.fits"
    transfer = fl.Response(np.broadcast_to(1 - np.exp(-((GRID.lx / 300) ** 2)), GRID.fourier_shape), GRID)
    fl.write_transfer(path, transfer)
    np.testing.assert_array_equal(fl.read_transfer(path, GRID).values, transfer.values)
    with pytest.raises(fl.InputError, match=r"transfer\.fits.*is shaped \(16, 20\)"):
        fl.read_transfer(path, GRID.replace(shape=(16, 20)))
    for plane in (transfer.values[0], np.fft.fftshift(np.hypot(*np.ogrid[-8:8, -9:9]) < 4) * 1.0):
        fits.writeto(path, np.fft.fftshift(plane), overwrite=True)
        with pytest.raises(MissingOptionError, match="transfer_centred") as error:
            fl.read_transfer(path, GRID)
        assert error.value.option_names == ("centred",)
        np.testing.assert_array_equal(fl.read_transfer(path, GRID, centred=True).values[0], plane)


def test_written_transfer_function_is_read_without_the_centred_option(tmp_path):
    transfer = fl.Response(1.0 * (GRID.ell > 1500), GRID)
    fl.write_transfer(tmp_path / "transfer.fits", transfer)
    np.testing.assert_array_equal(fl.read_transfer(tmp_path / "transfer.fits", GRID).values, transfer.values)


def test_transfer_functions_of_q_and_u_are_selected_by_extension_name(tmp_path):
    hdus = [
        fits.ImageHDU(np.full(GRID.shape, value), name=name)
        for name, value in zip("TUQ", (1, 0.8, 0.9), strict=True)
    ]
    fits.HDUList([fits.PrimaryHDU(), *hdus]).writeto(tmp_path / "transfer.fits")
    assert fl.read_transfer(tmp_path / "transfer.fits", GRID).values[:, 0, 0].tolist() == [0.9, 0.8]
