"""The dispatchers of the operator algebra. Register a rule on one to extend it to a new operator class.

Each dispatcher has a default rule for any ``Operator``. A rule for a subclass supplies a closed form.
"""

from multipledispatch import Dispatcher

apply = Dispatcher("apply", doc="apply(operator, field or expression or operator): the result of @")
scale = Dispatcher("scale", doc="scale(scalar, operator): the scalar multiple")
add = Dispatcher("add", doc="add(operator, operator or scalar): the sum")
merge_factors = Dispatcher(
    "merge_factors", doc="merge_factors(left, right): a single operator equal to the product, or None"
)
merge_terms = Dispatcher(
    "merge_terms", doc="merge_terms(left, right): a single operator equal to the sum, or None"
)

adjoint = Dispatcher("adjoint", doc="adjoint(operator): the value of operator.H")
inverse = Dispatcher("inverse", doc="inverse(operator): the value of operator.inv")
pseudo_inverse = Dispatcher("pseudo_inverse", doc="pseudo_inverse(operator): the value of operator.pinv")
precision = Dispatcher("precision", doc="precision(covariance): the inverse on the modes of nonzero variance")
square_root = Dispatcher("square_root", doc="square_root(operator): an S with S @ S.H equal to the operator")
sample = Dispatcher("sample", doc="sample(covariance, space, generator, batch shape): a Gaussian field")
log_determinant = Dispatcher(
    "log_determinant", doc="log_determinant(operator, space): ln |det| over the non-null modes"
)
rank = Dispatcher("rank", doc="rank(operator, space): the number of non-null modes, or None if unknown")
fourier_diagonal_approximation = Dispatcher(
    "fourier_diagonal_approximation",
    doc="fourier_diagonal_approximation(operator, space): a Fourier Diagonal of the gain on each mode",
)
product_diagonal_approximation = Dispatcher(
    "product_diagonal_approximation",
    doc="product_diagonal_approximation(diagonal, operator with a result_space): "
    "the Fourier-diagonal approximation of diagonal @ operator",
)
