"""The convergence of a lensing potential."""

from fieldlens.errors import InputError
from fieldlens.fields import Field, Map
from fieldlens.operators import fourier_filter


def kappa(phi: Field) -> Map:
    """Compute the lensing convergence, ``-laplacian(phi) / 2``.

    Args:
        phi: The lensing potential in rad^2: a spin-0 field in any basis, optionally batched.

    Returns:
        The dimensionless convergence, as a ``Map`` with the grid and batch shape of ``phi``.

    Raises:
        InputError: If ``phi`` is not a spin-0 field.
    """
    if not isinstance(phi, Field) or phi.spin != 0:
        raise InputError(f"kappa: phi must be a spin-0 field; got {phi!r:.80}")
    return (fourier_filter(phi.grid, lambda ell: ell**2 / 2) @ phi).to(Map)
