from itertools import product

import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_allclose

from fieldlens.backends import count_operations
from fieldlens.fields import (
    Basis,
    EBFourier,
    EBMap,
    Fourier,
    Grid,
    Map,
    QUFourier,
    QUMap,
    Space,
    TEBFourier,
    TEBMap,
    TQUMap,
    dot,
)
from tests.strategies import CLASSES_BY_SPIN, SHAPES, fields, grids, seeds

RECTANGULAR_SHAPES = [(128, 64), (64, 128), (45, 63)]


@given(fields(1))
def test_conversion_is_independent_of_intermediate_basis(random_fields):
    (field,) = random_fields
    for intermediate_class, target_class in product(CLASSES_BY_SPIN[field.spin], repeat=2):
        converted = field.to(intermediate_class).to(target_class)
        assert type(converted) is target_class
        assert_allclose(converted.array, field.to(target_class).array, atol=1e-12)


@given(fields(1, batch=(2, 3)))
def test_batched_conversion_matches_loop_over_elements(random_fields):
    (batch,) = random_fields
    for basis, index in product(Basis, [(0, 0), (1, 2)]):
        assert_allclose(batch.to(basis).array[index], batch[index].to(basis).array, atol=1e-12)


@pytest.mark.parametrize("shape", RECTANGULAR_SHAPES, ids=str)
def test_scalar_modes_match_numpy_and_commute_with_transposition(rng, shape):
    pixels = rng.standard_normal(shape)
    field = Map(pixels, Grid(shape, (2, -3), "float64"))
    transposed = Map(pixels.T, Grid(shape[::-1], (-3, 2), "float64"))
    assert_allclose(field.to(Fourier).array, np.fft.rfft2(pixels), atol=1e-11)
    smoothed, smoothed_transposed = (
        Fourier(source.to(Fourier).array * np.exp(-source.grid.ell / 2000), source.grid).to(Map).array
        for source in (field, transposed)
    )
    assert_allclose(smoothed_transposed, smoothed.T, atol=1e-13)


@pytest.mark.parametrize("shape", RECTANGULAR_SHAPES, ids=str)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-13)])
def test_pure_e_round_trip_keeps_b_zero_and_preserves_norm_up_to_nyquist(rng, shape, dtype, tolerance):
    grid = Grid(shape, (2, -3), dtype)
    e = rng.standard_normal(shape)
    stokes = EBMap([e, 0 * e], grid).to(QUMap)
    restored = QUMap(stokes.array, grid).to(EBMap)
    assert restored.array.dtype == dtype
    assert_allclose(restored.array, [e, 0 * e], rtol=0, atol=tolerance)
    assert dot(stokes, stokes) == pytest.approx(np.sum(e**2), rel=tolerance)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("sides", [(3, 3), (2, -3.5)], ids=str)
def test_qu_to_eb_rotation_is_orthogonal_on_real_maps(shape, sides):
    grid = Grid(shape, sides, "float64")
    identity = np.eye(2 * grid.size)
    unit_maps = identity.reshape(-1, 2, *shape)
    modes = QUMap(unit_maps, grid).to(EBFourier).array
    maps = np.fft.irfft2(modes, shape)
    assert_allclose(np.fft.rfft2(maps), modes, atol=1e-13)  # no imaginary part was lost
    matrix = maps.reshape(identity.shape)
    assert_allclose(matrix @ matrix.T, identity, atol=1e-13)
    assert_allclose(EBMap(unit_maps, grid).to(QUMap).array.reshape(identity.shape), matrix.T, atol=1e-13)


@given(grids())
def test_plane_wave_splits_into_e_and_b_by_wave_vector_angle(grid):
    y, x = np.indices(grid.shape) * np.reshape(grid.pixel_arcmin, (2, 1, 1))
    ky, kx = 2 * np.pi * np.array([1, 2]) / np.multiply(grid.shape, grid.pixel_arcmin)
    wave = np.cos(kx * x + ky * y + 0.3)
    angle = 2 * np.arctan2(ky, kx)
    q = 2 * wave
    u = 5 * wave
    expected = [wave, -q * np.cos(angle) - u * np.sin(angle), q * np.sin(angle) - u * np.cos(angle)]
    assert_allclose(TQUMap([wave, q, u], grid).to(TEBMap).array, expected, atol=1e-12)


@given(grids(), seeds())
def test_e_and_b_are_invariant_under_mirrored_storage(grid, seed):
    field = Space(grid, 2).white_noise(seed)
    dy, dx = grid.pixel_arcmin
    mirrored = QUMap(field.array[..., ::-1], grid.replace(pixel_arcmin=(dy, -dx)))
    assert_allclose(mirrored.to(EBMap).array[..., ::-1], field.to(EBMap).array, atol=1e-12)


@pytest.mark.parametrize("shape", [(45, 63), (12, 10)], ids=str)
@pytest.mark.parametrize("dx", [-3.0, 3.0])
def test_e_and_b_signs_match_pixell(rng, shape, dx):
    enmap = pytest.importorskip("pixell.enmap")
    from astropy.wcs import WCS

    wcs = WCS(naxis=2)
    wcs.wcs.ctype = ["RA---CAR", "DEC--CAR"]
    wcs.wcs.cdelt = [dx / 60, 2 / 60]
    wcs.wcs.crpix = [(shape[1] + 1) / 2, (shape[0] + 1) / 2]
    pixell_map = enmap.enmap(rng.standard_normal((3, *shape)), wcs)
    # pixell shrinks dx by the patch's mean cos(dec).
    sides = np.degrees(pixell_map.pixshape()) * 60 * [1, np.sign(dx)]
    grid = Grid(shape, tuple(sides), "float64")
    expected = np.asarray(enmap.map2harm(pixell_map))[..., : shape[1] // 2 + 1] * np.sqrt(grid.size)
    actual = TQUMap(pixell_map, grid).to(TEBFourier).array
    # The mean and the Nyquist lines have no direction, so the conventions differ there.
    row, column = np.indices(grid.fourier_shape)
    has_direction = (row + column > 0) & (2 * row != shape[0]) & (2 * column != shape[1])
    assert_allclose(actual[:, has_direction], expected[:, has_direction], atol=1e-9)


@pytest.mark.parametrize(
    ("source_class", "expected_counts"),
    [(QUMap, [0, 1, 1, 2]), (QUFourier, [1, 0, 0, 1]), (EBFourier, [1, 0, 0, 1]), (EBMap, [2, 1, 1, 0])],
)
def test_conversion_uses_minimum_number_of_ffts(source_class, expected_counts):
    field = Space(Grid(8, 3), 2).white_noise(0, (3,)).to(source_class)
    for target, expected_count in zip((QUMap, QUFourier, EBFourier, EBMap), expected_counts, strict=True):
        with count_operations() as counts:
            field.to(target)
        assert counts["fft"] == expected_count


def test_field_with_basis_cache_converts_only_once():
    field = Space(Grid(8, 3), 2).white_noise(0).remembering()
    with count_operations() as counts:
        assert field.to(EBFourier) is field.to(EBFourier)
        field.to(QUFourier)
    assert counts["fft"] == 1


def test_user_subclass_combines_with_its_parent_class():
    class Mask(Map):
        pass

    grid = Grid(8, 3)
    mask = Mask(np.full(grid.shape, 0.5), grid)
    ones = Map(np.ones(grid.shape), grid)
    assert_allclose((mask * ones + mask).array, 1)
    assert dot(mask, ones.to(Fourier)) == pytest.approx(32)
