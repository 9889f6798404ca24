import numpy as np
import pytest
from pixell import enmap

import fieldlens as fl
from fieldlens.io import from_ndmap, from_xarray, patch_wcs, require_same_sky, to_ndmap, to_xarray

GRID = fl.Grid((9, 15), (3.0, -2.0), "float64")
GRID = GRID.replace(wcs=patch_wcs(GRID, (350, -40)))


@pytest.mark.parametrize(("export_field", "import_field"), [(to_ndmap, from_ndmap), (to_xarray, from_xarray)])
@pytest.mark.parametrize(("spin", "batch"), [(0, ()), (0, (2,)), (2, ()), ((0, 2), (4, 2))])
def test_round_trip_preserves_values_class_and_wcs(rng, export_field, import_field, spin, batch):
    field = fl.Space(GRID, spin).white_noise(rng, batch).to(fl.Basis.STOKES_MAP)
    restored = import_field(export_field(field.to_fourier()), dtype="float64")
    assert (type(restored), restored.grid) == (type(field), GRID)
    np.testing.assert_allclose(restored.array.ravel(), field.array.ravel(), atol=1e-12)
    assert restored.batch_shape == batch
    require_same_sky(field, restored, "field", "copy")


def test_ndmap_conversion_matches_pixell_e_and_b_and_copies_values(rng):
    shape, wcs = enmap.geometry(np.radians([-50, 10]), shape=(21, 33), res=np.radians(0.05), proj="car")
    ndmap = enmap.ndmap(rng.standard_normal((3, *shape)), wcs)
    field = from_ndmap(ndmap * np.array([1, 1, -1])[:, None, None], unit="mK", convention="IAU")
    difference = field["P"].to(fl.EBMap).array / 1e3 - enmap.ifft(enmap.map2harm(ndmap)).real[1:]
    assert np.asarray(difference).std(axis=(1, 2)).max() < 2e-3
    assert not np.shares_memory(to_ndmap(field), field.array)
    np.testing.assert_allclose(to_ndmap(field).posmap(), ndmap.posmap())


def test_from_xarray_accepts_sliced_transposed_array_and_rejects_invalid_ones(rng):
    field = fl.TQUMap(rng.standard_normal((3, 9, 15)), GRID)
    array = to_xarray(field)
    cutout = from_xarray(array.sel(stokes=["Q", "U"], x=slice(4, 9)).transpose("x", "stokes", "y"))
    np.testing.assert_allclose(cutout.array, field.array[1:, :, 4:10], rtol=1e-6)
    np.testing.assert_allclose(
        cutout.grid.wcs.pixel_to_world_values(0, 2), GRID.wcs.pixel_to_world_values(4, 2)
    )
    for invalid_array, expected_message in [
        (array.isel(x=slice(None, None, -1)), "consecutive pixel indices"),
        (array.sel(stokes=["U", "Q"]), "labelled U, Q"),
        (array.drop_attrs(), "attributes units"),
        (field.array, "must be a DataArray"),
    ]:
        with pytest.raises(fl.InputError, match=expected_message):
            from_xarray(invalid_array)
