"""Wiener filters and constrained realizations of a field that enters the data linearly."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from fieldlens.backends import NO_PLANS, Array, use_plans
from fieldlens.errors import InputError
from fieldlens.expressions import Program
from fieldlens.fields import Field
from fieldlens.inference.linear.lensing_graph import approximate_lensing, remove_lensing
from fieldlens.inference.linear.response_operators import ResponseOperators, approximate_data_precision
from fieldlens.model import Posterior
from fieldlens.operators import Diagonal, NotLinearError, Operator, conjugate_gradient, depends_on
from fieldlens.operators.fourier_approximation import estimate_fourier_gain
from fieldlens.operators.iterative.cg import run_cg_iterations

# A relative residual of this size in a draw changes chi-squared by about 1 at 256 x 256 pixels.
DRAW_TOLERANCE = 1e-4
_INNER_TOLERANCE = 0.1
_MAX_INNER_ITERATIONS = 40


class ApproximateInverse(Protocol):
    """An inexact solve. ``accuracy_factor`` divides its tolerance and multiplies its iteration limit."""

    def __call__(self, residual: Field, accuracy_factor: float = 1.0, /) -> Field: ...


class ConditionalSolution(NamedTuple):
    """A conditional mean or draw: the field x = mean + S z, and the whitened field z."""

    field: Field
    whitened: Field


class GaussianConditional:
    """The distribution of the latent field x called ``name``, given all other variables.

    It solves for z, where x = mean + S z and S S† is the prior covariance. The precision of z is
    I + S† A† N^-1 A S (Eq. 29 of Millea et al. 2021), which is invertible even if a spectrum has zeros.

    Attributes:
        prior: The term of the posterior that defines x.
        children: The terms that depend on x, by name.
        responses: The operator A of each child.

    Raises:
        NotLinearError: If the distribution is not Gaussian.
    """

    def __init__(self, posterior: Posterior, name: str) -> None:
        latent = posterior.latents[name]
        self.name = name
        self.space = latent.space
        self.prior = posterior.terms[name]
        self.children = {child: term for child, term in posterior.terms.items() if name in term.parents}
        if any(depends_on(term.cov, latent) for term in self.children.values()):
            raise NotLinearError
        means = [term.mean for term in self.children.values()]
        self.responses = ResponseOperators.from_means(means, latent)
        self._unlensed_responses = ResponseOperators.from_means(remove_lensing(means), latent)
        self._approximate_responses = ResponseOperators.from_means(approximate_lensing(means), latent)
        self._residual_program = Program(*(term.residual for term in self.children.values()))
        self._prior_mean_program = Program(self.prior.mean)

    def _evaluate_noise_precisions(self, values: Mapping[str, Any]) -> list[Operator]:
        return [term.precision.given(values) for term in self.children.values()]

    def approximate_data_precision(self, values: Mapping[str, Any]) -> Diagonal:
        """Approximate A† N^-1 A by a harmonic diagonal: the inverse noise of each mode of the field."""
        responses = self._unlensed_responses.given(values)
        return approximate_data_precision(responses, self._evaluate_noise_precisions(values), self.space)

    @use_plans(NO_PLANS)  # a run stores no FFT plans for a batch of probes
    def _estimate_data_precision(self, values: Mapping[str, Any]) -> Diagonal:
        """Estimate the diagonal of A† N^-1 A in multipole bins, including the mode coupling of masks."""
        responses = self._unlensed_responses.given(values)
        precisions = self._evaluate_noise_precisions(values)
        terms = []
        for response, precision, child in zip(responses, precisions, self.children.values(), strict=True):
            whitening = precision.fourier_approximation(child.space).sqrt
            terms.append(estimate_fourier_gain(response.H @ whitening, child.space).power(2))
        return sum(terms[1:], terms[0])

    def build_diagonal_preconditioner(self, values: Mapping[str, Any]) -> Operator:
        """Build the preconditioner of Eq. 31, including the power that masks scatter between modes."""
        prior_root = self.prior.cov.given(values).sqrt.fourier_approximation(self.space)
        analytic = self.approximate_data_precision(values).entries
        estimated = self._estimate_data_precision(values).entries
        entries = estimated.with_array(np.maximum(analytic.array, estimated.array))
        return (1 + prior_root @ Diagonal.from_entries(entries) @ prior_root).inv

    def build_approximate_inverse(self, values: Mapping[str, Any], lensed: bool = True) -> ApproximateInverse:
        """Approximate the inverse precision of z by the nested solve of Eqs. 30 and 31.

        The inner system has approximate lensing operators if ``lensed``, and otherwise none.
        """
        prior_root = self.prior.cov.given(values).sqrt
        noise_precisions = self._evaluate_noise_precisions(values)

        def build_precision(responses: ResponseOperators) -> Operator:
            whitened_responses = responses.given(values).with_right_factor(prior_root)
            return 1 + whitened_responses.build_data_precision(noise_precisions)

        unlensed_precision = build_precision(self._unlensed_responses)
        if isinstance(unlensed_precision, Diagonal) or not self.children:
            return lambda residual, accuracy_factor=1.0: unlensed_precision.inv @ residual
        precision = build_precision(self._approximate_responses) if lensed else unlensed_precision
        preconditioner = self.build_diagonal_preconditioner(values)
        grid = self.space.grid
        harmonic_class = type(self.space.zeros(basis=grid.harmonic_basis))

        def apply_to_arrays(arrays: list[Array]) -> list[Array]:
            return [(precision @ harmonic_class.wrap(arrays[0], grid)).to(harmonic_class).array]

        apply_optimized = grid.device.optimize_repeated_calls(apply_to_arrays)

        def apply_precision(field: Field) -> Field:
            (array,) = apply_optimized([field.to(harmonic_class).array])
            return harmonic_class.wrap(array, grid)

        def solve_approximately(residual: Field, accuracy_factor: float = 1.0) -> Field:
            solution, _ = run_cg_iterations(
                apply_precision,
                residual,
                preconditioner.__matmul__,
                lambda initial_norm_squared: (_INNER_TOLERANCE / accuracy_factor) ** 2 * initial_norm_squared,
                round(accuracy_factor * _MAX_INNER_ITERATIONS),
            )
            return solution

        return solve_approximately

    def solve(
        self,
        values: Mapping[str, Any],
        rng: np.random.Generator | None = None,
        batch: tuple[int, ...] = (),
        *,
        preconditioner: Operator | None = None,
        **solver_options: Any,
    ) -> ConditionalSolution:
        """Compute the conditional mean or, with ``rng``, draws of batch shape ``batch``.

        ``solver_options`` are keyword arguments of ``conjugate_gradient``.
        """
        harmonic_basis = self.space.grid.harmonic_basis
        prior_root = self.prior.cov.given(values).sqrt
        (prior_mean,) = self._prior_mean_program.evaluate(values)
        if prior_mean is None:
            prior_mean = self.space.zeros(basis=harmonic_basis)
        responses = self.responses.given(values).with_right_factor(prior_root)
        noise_precisions = self._evaluate_noise_precisions(values)
        residuals = self._residual_program.evaluate({**values, self.name: prior_mean})
        right_side = self.space.zeros(batch, harmonic_basis)
        if rng is not None:
            right_side += self.space.white_noise(rng, batch)
            residuals = [
                residual + child.cov.given(values).sample(rng, batch, child.space)
                for residual, child in zip(residuals, self.children.values(), strict=True)
            ]
        right_side += responses.sum_adjoints(
            precision @ residual for precision, residual in zip(noise_precisions, residuals, strict=True)
        )
        precondition = preconditioner.__matmul__ if preconditioner else self.build_approximate_inverse(values)
        matrix = 1 + responses.build_data_precision(noise_precisions)
        whitened = conjugate_gradient(matrix.__matmul__, right_side, precondition, **solver_options).field
        return ConditionalSolution(prior_root @ whitened + prior_mean, whitened)


def _build_conditional(
    posterior: Posterior, values: Mapping[str, Any]
) -> tuple[GaussianConditional, dict[str, Any]]:
    """Return the conditional of the one latent field that ``values`` omits, and the other symbols' values."""
    posterior = posterior.given(**values)
    if len(posterior.latents) != 1:
        raise InputError(
            "every latent field except the one to filter must have a value; "
            f"got no value for: {', '.join(posterior.latents) or 'none'}"
        )
    (name,) = posterior.latents
    try:
        return GaussianConditional(posterior, name), posterior.defaults | posterior.known_values
    except NotLinearError:
        raise InputError(
            f"{name} does not enter the data linearly, so it has no Wiener filter; use joint_map"
        ) from None


def wiener_filter(
    posterior: Posterior,
    /,
    *,
    tolerance: float | None = None,
    max_iterations: int = 2000,
    preconditioner: Operator | None = None,
    **values: Any,
) -> Field:
    """Compute the Wiener filter: the posterior mean of one latent field, given all other variables.

    Args:
        posterior: Model and data. Each element of a batch of data is filtered independently.
        tolerance: Relative residual at which conjugate gradient stops. The default is 1e-5 in float32 and
            1e-10 in float64.
        max_iterations: Maximum number of conjugate gradient iterations.
        preconditioner: Approximate inverse of I + S† A† N^-1 A S, where S is the square root of the prior
            covariance, A the response and N the noise covariance. The default is a nested solve with
            approximate lensing.
        **values: A value for every latent field except the one to filter, such as ``phi=phi``, and
            optionally for parameters. Other parameters keep their defaults.

    Returns:
        The filtered field, with the grid, spin and units of its ``Latent``. Its batch shape is the broadcast
        of the batch shapes of the data and ``values``. Convert it with ``to`` before reading its array.

    Raises:
        InputError: If ``values`` does not leave exactly one latent field, if that field does not enter the
            data linearly, or if ``tolerance`` is not positive.
        ConvergenceError: If ``tolerance`` is not reached in ``max_iterations``.

    Example:
        >>> unlensed = fl.wiener_filter(posterior, phi=phi).to(fl.QUMap)
    """
    conditional, known_values = _build_conditional(posterior, values)
    solution = conditional.solve(
        known_values, tolerance=tolerance, max_iterations=max_iterations, preconditioner=preconditioner
    )
    return solution.field


def constrained_draw(
    posterior: Posterior,
    rng: np.random.Generator | int | None,
    /,
    *,
    batch: tuple[int, ...] = (),
    tolerance: float = DRAW_TOLERANCE,
    max_iterations: int = 2000,
    preconditioner: Operator | None = None,
    **values: Any,
) -> Field:
    """Draw constrained realizations: samples of one latent field, given all other variables.

    Args:
        posterior: Model and data.
        rng: Random generator or seed. None uses fresh entropy.
        batch: Batch shape of the independent draws, such as ``(4,)``.
        tolerance: Relative residual at which conjugate gradient stops.
        max_iterations: Maximum number of conjugate gradient iterations.
        preconditioner: Preconditioner of the solve; see ``wiener_filter``.
        **values: A value for every latent field except the one to draw, and optionally for parameters.
            Other parameters keep their defaults.

    Returns:
        The draws, with the grid, spin and units of the ``Latent``. Their batch shape is the broadcast of
        ``batch`` and the batch shapes of the data and ``values``.

    Raises:
        InputError: If ``values`` does not leave exactly one latent field, if that field does not enter the
            data linearly, or if ``tolerance`` is not positive.
        ConvergenceError: If ``tolerance`` is not reached in ``max_iterations``.
    """
    conditional, known_values = _build_conditional(posterior, values)
    solution = conditional.solve(
        known_values,
        np.random.default_rng(rng),
        np.broadcast_shapes(batch, posterior.batch_shape(known_values)),
        tolerance=tolerance,
        max_iterations=max_iterations,
        preconditioner=preconditioner,
    )
    return solution.field
