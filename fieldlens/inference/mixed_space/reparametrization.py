"""The mixed variables, in which the posterior is nearly Gaussian (Eqs. 25 and 26 of Millea et al. 2021)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fieldlens.backends import Array
from fieldlens.expressions import Expression, Symbol, apply_rule
from fieldlens.fields.grid import ARCMIN
from fieldlens.inference.linear.lensing_graph import Lensing, find_lensing
from fieldlens.inference.linear.response_operators import approximate_data_precision
from fieldlens.inference.linear.wiener import GaussianConditional
from fieldlens.lensing.reconstruction_noise import compute_inverse_n0
from fieldlens.model import Normal, Posterior
from fieldlens.model.priors import FromUnbounded, UnboundedLogPrior
from fieldlens.operators import (
    Diagonal,
    Identity,
    NotLinearError,
    Operator,
    SquareRoot,
    as_operator,
    extract_linear_operator,
)
from fieldlens.operators.composite_rules import split_eigenbasis
from fieldlens.operators.fourier_approximation import build_regularized_approximation

# The ratio of signal to noise power above which a field with temperature is mixed with the full flow.
_MAX_SMOOTH_SIGNAL_TO_NOISE = 3e4
_DEFAULT_SKY_NOISE_UK_ARCMIN = 12.0
# N0 is infinite at an L that is no sum of two observed wave vectors. Any limit far above the signal works.
_MAX_NOISE_TO_SIGNAL = 1e4


@dataclass(frozen=True)
class Mixing:
    """Options of the mixed variables (Eqs. 25 and 26 of Millea et al. 2021).

    They affect how fast a sampler or an optimizer converges, and not the posterior.

    Attributes:
        sky_noise: N_f, as a Fourier-diagonal covariance of the CMB field. The default is white noise of
            12 uK arcmin.
        potential_noise: N_phi, as a Fourier-diagonal covariance of the lensing potential. The default is the
            N0 of the quadratic estimator, combined with the noise of any tracers.
        lensed: Whether to mix the fields. If false, each field is only whitened by its prior covariance.
        smooth: Whether the lensing operator in the mixed CMB field f' is restricted to the measured scales.
            It then uses only the modes of phi that exceed their noise, and displaces the smallest scales of
            the CMB less. The other modes would couple phi to the prior of the CMB, which slows the mixing of
            A_phi and of the largest scales about threefold. The default is true, except for temperature far
            above its noise, where the omitted lensing would increase the curvature in phi.
    """

    sky_noise: Operator | None = None
    potential_noise: Operator | None = None
    lensed: bool = True
    smooth: bool | None = None


def to_mixed_name(name: str) -> str:
    """Return the name of the mixed variable that replaces the latent field or parameter ``name``."""
    return f"{name}'"


class MixedVariables:
    """A posterior in terms of mixed fields and unbounded parameters, each named with a prime.

    A mixed field x' has a Gaussian prior, whose normalization contains the Jacobian of the change of
    variables. A latent field that cannot be mixed is whitened by its prior covariance or, if the square root
    of that has no closed form, left unchanged. The dictionaries are keyed by the original names.

    Attributes:
        known_values: The values of the fixed parameters and, unless ``symbolic_data``, of the data.
        log_density: The expression for the log density of the mixed variables.
        log_priors: The expression for the log prior of each mixed variable.
        originals: The expression for each latent field and free parameter.
        from_white: For each mixed or whitened field x = mean + S white, x' in terms of the symbol "white".
        precisions: For each field, a harmonic diagonal that approximates the Hessian in x'.
        data_terms: The term of each known field, in the mixed variables.
        conditionals: The conditional distributions of the fields that can be drawn exactly.
    """

    def __init__(
        self,
        posterior: Posterior,
        mixing: Mixing,
        chain_batch_shape: tuple[int, ...] = (),
        symbolic_data: bool = False,
    ) -> None:
        self.posterior = posterior
        self._mixing = mixing
        fixed_parameters = {
            name: value for name, value in posterior.defaults.items() if name not in posterior.free_parameters
        }
        self.known_values: dict[str, Any] = fixed_parameters | posterior.known_values
        self.batch_shape = (*chain_batch_shape, *posterior.batch_shape(self.known_values))
        if symbolic_data:
            for name in posterior.observed:
                del self.known_values[name]
        self.originals: dict[str, Expression] = {}
        self.from_white: dict[str, Expression] = {}
        self.precisions: dict[str, Diagonal] = {}
        self.log_priors: dict[str, Expression] = {}
        self.conditionals = _find_gaussian_conditionals(posterior)
        self._add_unbounded_parameters()
        if lensing := self._find_mixable_lensing():
            self._add_mixed_fields(lensing)
        for name in posterior.terms:
            if name in posterior.latents and name not in self.originals:
                self._add_whitened_field(name)
        self.data_terms = {
            name: self._build_mixed_term(name) for name in posterior.terms if name not in posterior.latents
        }
        log_prior = sum(self.log_priors.values())
        log_likelihood = sum(term.log_density for term in self.data_terms.values())
        self.log_density = log_prior + log_likelihood
        self.conditionals = {
            name: conditional for name, conditional in self.conditionals.items() if name in self.from_white
        }

    def to_unbounded(self, values: Mapping[str, Any]) -> dict[str, Array]:
        """Return the unbounded coordinates of the free parameters by mixed name, with ``batch_shape``."""
        coordinates = {}
        for name, parameter in self.posterior.free_parameters.items():
            assert parameter.prior is not None
            coordinate = parameter.prior.to_unbounded(values[name])
            coordinates[to_mixed_name(name)] = np.broadcast_to(coordinate, self.batch_shape + parameter.shape)
        return coordinates

    def _build_mixed_term(self, name: str) -> Normal:
        """Return the term of the field ``name``, in the mixed variables that have been added so far."""
        return self.posterior.terms[name].given(self.known_values | self.originals)

    def _evaluate_prior_covariance(self, name: str) -> Operator:
        return self.posterior.terms[name].cov.given(self.posterior.reference_values)

    def _approximate_prior_covariance(self, name: str) -> Operator:
        return self._evaluate_prior_covariance(name).fourier_approximation(self.posterior.terms[name].space)

    def _add_unbounded_parameters(self) -> None:
        for name, parameter in self.posterior.free_parameters.items():
            assert parameter.prior is not None
            coordinate = Symbol(to_mixed_name(name), shape=parameter.shape)
            core_ndim = len(parameter.shape)
            self.originals[name] = apply_rule(FromUnbounded(parameter.prior, core_ndim), coordinate)
            self.log_priors[name] = apply_rule(UnboundedLogPrior(parameter.prior, core_ndim), coordinate)

    def _find_mixable_lensing(self) -> Lensing | None:
        """Return the model's lensing, if both fields have independent, zero-mean, harmonic priors."""
        lensing = find_lensing(self.posterior) if self._mixing.lensed else None
        if lensing is None or lensing.cmb not in self.conditionals:
            return None
        for name in (lensing.cmb, lensing.potential):
            prior = self.posterior.terms[name]
            _, variances = split_eigenbasis(prior.cov)
            is_harmonic = isinstance(variances + Identity().fourier_approximation(prior.space), Diagonal)
            depends_on_latents = not prior.parents.isdisjoint(self.posterior.latents)
            if prior.mean is not None or not is_harmonic or depends_on_latents:
                return None
        return lensing

    def _add_mixed_fields(self, lensing: Lensing) -> None:
        """Add the mixed potential, and then the mixed CMB field, which depends on it."""
        cmb_space = self.posterior.terms[lensing.cmb].space
        conditional = self.conditionals[lensing.cmb]
        data_precision = conditional.approximate_data_precision(self.posterior.reference_values)
        potential_noise = build_regularized_approximation(
            as_operator(self._mixing.potential_noise or self._compute_n0(lensing, data_precision)),
            self.posterior.terms[lensing.potential].space,
        )
        self._add_mixed_field(lensing.potential, potential_noise, potential_noise.inv, Identity())

        smooth = self._mixing.smooth
        if smooth is None:
            smooth = cmb_space.spin == 2 or not self._is_nearly_noiseless(lensing.cmb, data_precision)
        phi = self.originals[lensing.potential]
        if smooth:
            signal_to_noise = self._approximate_prior_covariance(lensing.potential) @ potential_noise.inv
            phi = signal_to_noise @ signal_to_noise @ (1 + signal_to_noise @ signal_to_noise).inv @ phi
        # A flow's log-determinant is below 1/20 of its tolerance times the number of modes.
        tolerance = min(1e-4, 2 / cmb_space.dimension)
        flow = lensing.operator.build_invertible_approximation(tolerance, phi=phi, first_order=smooth)
        default_noise = (_DEFAULT_SKY_NOISE_UK_ARCMIN * ARCMIN) ** 2 / cmb_space.grid.spectrum_normalization
        sky_noise = as_operator(self._mixing.sky_noise or default_noise)
        self._add_mixed_field(
            lensing.cmb, build_regularized_approximation(sky_noise, cmb_space), data_precision, flow
        )

    def _is_nearly_noiseless(self, name: str, data_precision: Operator) -> bool:
        signal_to_noise = self._approximate_prior_covariance(name) @ data_precision
        return bool(signal_to_noise.entries.array.max() >= _MAX_SMOOTH_SIGNAL_TO_NOISE)

    def _compute_n0(self, lensing: Lensing, data_precision: Operator) -> Operator:
        """Return the finite reconstruction noise of the potential, from the CMB and any tracers."""
        inverse_n0 = compute_inverse_n0(
            self._evaluate_prior_covariance(lensing.cmb),
            self._evaluate_prior_covariance(lensing.potential),
            data_precision,
            self.posterior.terms[lensing.cmb].space,
        )
        precision = inverse_n0 + self._approximate_tracer_precision(lensing.potential)
        min_precision = self._approximate_prior_covariance(lensing.potential).pinv / _MAX_NOISE_TO_SIGNAL
        space = self.posterior.terms[lensing.potential].space
        return build_regularized_approximation(precision + min_precision, space).inv

    def _approximate_tracer_precision(self, name: str) -> Operator:
        """Return the inverse noise of the field ``name`` from the observations that are linear in it."""
        latent = self.posterior.latents[name]
        reference_values = self.posterior.reference_values
        responses = []
        noise_precisions = []
        for term in self.posterior.terms.values():
            try:
                response = extract_linear_operator(term.mean, latent)
            except NotLinearError:
                continue
            responses.append(response.given(reference_values))
            noise_precisions.append(term.precision.given(reference_values))
        return approximate_data_precision(responses, noise_precisions, latent.space)

    def _add_mixed_field(self, name: str, noise: Operator, data_precision: Operator, flow: Operator) -> None:
        """Define x' = flow (C + 2 N)^1/2 z, where x = C^1/2 z and N is added in the eigenbasis of C."""
        prior = self._build_mixed_term(name)
        eigenvectors, variances = split_eigenbasis(prior.cov)
        mixed_variances = variances + 2 * noise
        unlensed = eigenvectors.H @ flow.inv @ Symbol(to_mixed_name(name), prior.space)
        self.originals[name] = eigenvectors @ variances.sqrt @ mixed_variances.power(-0.5) @ unlensed
        self.from_white[name] = flow @ eigenvectors @ mixed_variances.sqrt @ Symbol("white", prior.space)
        self.log_priors[name] = Normal(unlensed, cov=mixed_variances).log_density
        covariance = self._approximate_prior_covariance(name)
        self.precisions[name] = (1 + covariance @ data_precision) @ (covariance + 2 * noise).inv  # Eq. 32

    def _add_whitened_field(self, name: str) -> None:
        """Define x = mean + C^1/2 x' or, if that square root needs an iterative method, x = x'."""
        prior = self._build_mixed_term(name)
        mixed = Symbol(to_mixed_name(name), prior.space)
        reference_values = self.posterior.reference_values
        if _has_iterative_root(prior.cov.sqrt):
            self.originals[name] = mixed
            self.log_priors[name] = Normal(mixed, mean=prior.mean, cov=prior.cov).log_density
            precision = self.posterior.terms[name].precision.given(reference_values)
        else:
            fluctuation = prior.cov.sqrt @ mixed
            self.originals[name] = fluctuation if prior.mean is None else prior.mean + fluctuation
            self.from_white[name] = Symbol("white", prior.space)
            self.log_priors[name] = Normal(mixed, cov=1.0).log_density
            precision = Identity()
            if name in self.conditionals:
                data_precision = self.conditionals[name].approximate_data_precision(reference_values)
                precision = 1 + self._approximate_prior_covariance(name) @ data_precision
        self.precisions[name] = build_regularized_approximation(precision, prior.space)


def _find_gaussian_conditionals(posterior: Posterior) -> dict[str, GaussianConditional]:
    """Return the conditional of each latent field that is Gaussian and that no other latent depends on."""
    conditionals = {}
    for name in posterior.latents:
        try:
            conditional = GaussianConditional(posterior, name)
        except NotLinearError:
            continue
        if conditional.children.keys().isdisjoint(posterior.latents):
            conditionals[name] = conditional
    return conditionals


def _has_iterative_root(value: object) -> bool:
    """Return whether an operator, or a tuple of operator arguments, contains a ``SquareRoot``."""
    if isinstance(value, SquareRoot):
        return True
    if isinstance(value, Operator):
        return _has_iterative_root(tuple(value.arguments.values()))
    return type(value) is tuple and any(map(_has_iterative_root, value))
