"""Test operators paired with reference matrices that are built with NumPy alone.

A matrix acts on Stokes maps flattened in C order.
"""

from typing import NamedTuple

import numpy as np

import fieldlens as fl

STOKES_MAP_CLASSES = {0: fl.Map, 2: fl.QUMap, (0, 2): fl.TQUMap}


class OperatorWithMatrix(NamedTuple):
    operator: fl.Operator
    matrix: np.ndarray


def flatten_pixels(field):
    pixels = field.to(STOKES_MAP_CLASSES[field.spin]).array
    return pixels.reshape(*field.batch_shape, -1).astype(np.float64)


def compute_matrix(operator, space):
    identity = np.eye(space.dimension).reshape(-1, *space.map_shape)
    unit_vectors = STOKES_MAP_CLASSES[space.spin](identity, space.grid)
    return flatten_pixels(operator @ unit_vectors).T


def assert_close(actual, expected, tolerance=1e-10):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * abs(np.asarray(expected)).max())


def assert_matches_matrix(operator, matrix, space, tolerance=1e-10):
    assert_close(compute_matrix(operator, space), matrix, tolerance)


def build_dft_matrix(grid):
    """Return the unitary transform from pixels to the full Fourier plane."""
    rows, columns = (np.exp(-2j * np.pi * np.outer(np.arange(n), np.arange(n)) / n) for n in grid.shape)
    return np.kron(rows, columns) / np.sqrt(grid.size)


def compute_wavenumbers(grid):
    pixel_sizes = np.deg2rad(np.array(grid.pixel_arcmin) / 60)
    axes = (2 * np.pi * np.fft.fftfreq(n, size) for n, size in zip(grid.shape, pixel_sizes, strict=True))
    return np.meshgrid(*axes, indexing="ij")


def build_phase_matrix(space, cos, sin):
    """Return the matrix that multiplies the last two components, as x + iy, by cos + i sin."""
    size = space.grid.size
    cos_block = np.diag(np.broadcast_to(cos, space.grid.shape).ravel())
    sin_block = np.diag(np.broadcast_to(sin, space.grid.shape).ravel())
    matrix = np.eye(space.dimension)
    matrix[-2 * size :, -2 * size :] = np.block([[cos_block, -sin_block], [sin_block, cos_block]])
    return matrix


def build_basis_matrix(space, basis):
    """Return the unitary matrix from Stokes maps to ``basis``."""
    if basis == fl.Basis.STOKES_MAP or (space.spin == 0 and basis == fl.Basis.EB_MAP):
        return np.eye(space.dimension)
    to_fourier = np.kron(np.eye(space.component_count), build_dft_matrix(space.grid))
    if basis == fl.Basis.STOKES_FOURIER or space.spin == 0:
        return to_fourier
    ly, lx = compute_wavenumbers(space.grid)
    angle = np.where((lx == 0) & (ly == 0), 0, 2 * np.arctan2(ly, lx))
    is_nyquist = (2 * np.indices(space.grid.shape) == np.reshape(space.grid.shape, (2, 1, 1))).any(axis=0)
    sin = np.where(is_nyquist, abs(np.sin(angle)), np.sin(angle))
    to_eb_fourier = build_phase_matrix(space, -np.cos(angle), sin) @ to_fourier
    return to_eb_fourier if basis == fl.Basis.EB_FOURIER else to_fourier.conj().T @ to_eb_fourier


def build_diagonal_matrix(space, basis, entries):
    """Return the pixel-space matrix of an operator that is diagonal in ``basis``."""
    basis_matrix = build_basis_matrix(space, basis)
    entries = np.broadcast_to(entries, (space.component_count, *space.grid.shape)).ravel()
    matrix = basis_matrix.conj().T @ (entries[:, None] * basis_matrix)
    assert abs(matrix.imag).max() <= 1e-12 * abs(matrix).max()
    return matrix.real


def make_diagonal(space, basis, rng, entry_type="positive", is_scalar=False):
    """Make a random diagonal operator and its matrix.

    ``entry_type`` is "positive", "singular", or "general": signed for pixels and complex for Fourier modes.
    With ``is_scalar`` the entries are a spin-0 field, which multiplies every component.
    """
    entry_space = fl.Space(space.grid, 0) if is_scalar else space
    shape = (entry_space.component_count, *space.grid.shape)

    def reflect_modes(array):
        return np.roll(array[:, ::-1, ::-1], 1, axis=(1, 2)) if basis.is_fourier else array

    magnitudes = rng.uniform(0.25, 1, shape)
    phases = rng.uniform(-3, 3, shape)
    entries = magnitudes + reflect_modes(magnitudes)
    if entry_type == "singular":
        entries = np.where(entries > np.quantile(entries, 0.3), entries, 0)
    elif entry_type == "general" and basis.is_fourier:
        entries = entries * np.exp(1j * (phases - reflect_modes(phases)))
    elif entry_type == "general":
        entries = entries * np.sign(phases)
    planes = entries[..., : space.grid.fourier_shape[1]] if basis.is_fourier else entries
    field_class = type(entry_space.zeros(basis=basis))
    field = field_class(planes[0] if entry_space.spin == 0 else planes, space.grid)
    return OperatorWithMatrix(fl.Diagonal(field), build_diagonal_matrix(space, field.basis, entries))


def make_pixel_diagonal(space, rng, entry_type="positive"):
    return make_diagonal(space, fl.Basis.STOKES_MAP, rng, entry_type)


def make_fourier_diagonal(space, rng, entry_type="positive"):
    return make_diagonal(space, fl.Basis.EB_FOURIER, rng, entry_type)


def build_rotation_matrix(space, degrees):
    return build_phase_matrix(space, np.cos(2 * np.deg2rad(degrees)), np.sin(2 * np.deg2rad(degrees)))


def make_rotation(space, degrees):
    angle = fl.Map(degrees, space.grid) if np.ndim(degrees) else degrees
    return OperatorWithMatrix(fl.Rotation(degrees=angle), build_rotation_matrix(space, degrees))


def compute_log_pseudo_determinant(matrix):
    singular_values = np.linalg.svd(matrix, compute_uv=False)
    return np.log(singular_values[singular_values > 1e-10 * singular_values[0]]).sum()


def assert_drawn_from(draws, covariance):
    """Assert that the sample mean and covariance of the rows of ``draws`` are within 5.5 standard errors."""
    draw_count = len(draws)
    variance = np.diag(covariance)
    floor = 1e-9 * variance.max()
    assert np.all(abs(draws.mean(axis=0)) <= 5.5 * np.sqrt(abs(variance) / draw_count) + np.sqrt(floor))
    standard_error = np.sqrt(abs(np.outer(variance, variance) + covariance**2) / draw_count)
    assert np.all(abs(draws.T @ draws / draw_count - covariance) <= 5.5 * standard_error + floor)


def make_small_space(spin=2, shape=(5, 6), dtype="float64"):
    """Make a space whose default dimension is below the probe count, so that stochastic traces are exact."""
    return fl.Space(fl.Grid(shape, (3.0, -2.0), dtype), spin)
