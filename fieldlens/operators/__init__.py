"""Linear operators on fields: their algebra, closed forms, and iterative fallbacks."""

from fieldlens.operators import rules
from fieldlens.operators.bands import bands
from fieldlens.operators.base import Operator
from fieldlens.operators.composite import Identity, as_operator
from fieldlens.operators.diagonal import Diagonal
from fieldlens.operators.iterative.cg import conjugate_gradient
from fieldlens.operators.iterative.chebyshev_sqrt import SquareRoot
from fieldlens.operators.iterative.inverse import Inverse
from fieldlens.operators.iterative.pencil import Pencil
from fieldlens.operators.iterative.stochastic_logdet import estimate_logdet
from fieldlens.operators.linearity import NotLinearError, depends_on, extract_linear_operator
from fieldlens.operators.restriction import Component, Resample
from fieldlens.operators.rotation import Rotation
from fieldlens.operators.spectral import covariance, fourier_filter
from fieldlens.operators.testing import OperatorCheckError, check_operator, to_dense

__all__ = [
    "Component",
    "Diagonal",
    "Identity",
    "Inverse",
    "NotLinearError",
    "Operator",
    "OperatorCheckError",
    "Pencil",
    "Resample",
    "Rotation",
    "SquareRoot",
    "as_operator",
    "bands",
    "check_operator",
    "conjugate_gradient",
    "covariance",
    "depends_on",
    "estimate_logdet",
    "extract_linear_operator",
    "fourier_filter",
    "rules",
    "to_dense",
]
