"""The joint distribution of fields and parameters, from which every inference method is derived."""

import copy
from collections.abc import Callable, Mapping
from functools import cached_property
from graphlib import CycleError, TopologicalSorter

import numpy as np

from fieldlens.backends import Array, Backend, freeze_array
from fieldlens.errors import InputError
from fieldlens.expressions import (
    Operand,
    Program,
    Symbol,
    Value,
    apply_rule,
    collect_symbols,
    format_latex,
    substitute,
)
from fieldlens.fields import Field
from fieldlens.model.normal import Normal
from fieldlens.model.priors import LogPrior
from fieldlens.model.variables import FieldVariable, Latent, Observed, Parameter
from fieldlens.operators.broadcasting import broadcast_batch_shapes

# The cached properties that depend on the terms or the known values.
_DERIVED_ATTRIBUTES = ("log_density", "_program")


def _index_terms(terms: tuple[Normal, ...]) -> dict[str, Normal]:
    """Return the terms by the name of their variable, which must be unique."""
    names = [next(iter(term.variable.symbols)) for term in terms]
    if duplicate_names := {name for name in names if names.count(name) > 1}:
        raise InputError(f"{', '.join(sorted(duplicate_names))} has more than one distribution")
    return dict(zip(names, terms, strict=True))


def _sort_topologically(terms: Mapping[str, Normal]) -> dict[str, Normal]:
    parents = {name: [other for other in terms if other in term.parents] for name, term in terms.items()}
    try:
        return {name: terms[name] for name in TopologicalSorter(parents).static_order()}
    except CycleError as error:
        raise InputError(f"the terms have a circular dependency: {' -> '.join(error.args[1])}") from None


class Posterior:
    """The joint distribution of a model: the product of its ``Normal`` terms and its parameters' priors.

    The density, its gradients, the simulator and the conditional distributions are all derived from the
    terms. Methods take the values of symbols as keyword arguments. Axes of a value that precede its own shape
    are a batch, with one result per batch element. A posterior is not modified by its methods, and can be
    pickled.

    Args:
        *terms: One ``Normal`` for each ``Latent`` field, and one for each ``Observed`` field that is data,
            in any order.

    Attributes:
        terms: The ``Normal`` of each field by name, ordered so that each follows those it depends on.
        latents: The ``Latent`` fields by name, except those that ``given`` has fixed.
        parameters: The ``Parameter`` symbols by name, except those that ``given`` has fixed.
        known_values: The values of the observed fields, and of the symbols that ``given`` has fixed, by name.

    Raises:
        InputError: If there are no terms, a field has several distributions, a latent field has none, two
            symbols have one name, or the terms depend on each other in a cycle.

    Example:
        >>> posterior = fl.Posterior(
        ...     fl.Normal(f, cov=C_f),
        ...     fl.Normal(phi, cov=A_phi * C_phi),
        ...     fl.Normal(d, mean=B @ fl.LenseFlow(phi) @ f, cov=C_n),
        ... )
        >>> truth = posterior.simulate(0)
        >>> posterior.with_data(d=truth["d"]).logpdf(f=truth["f"], phi=truth["phi"], A_phi=1.1)
    """

    def __init__(self, *terms: Normal) -> None:
        if not terms:
            raise InputError("Posterior requires one or more Normal terms; got none")
        for term in terms:
            if not (isinstance(term, Normal) and isinstance(term.variable, FieldVariable)):
                raise InputError(f"each term must be a Normal of a Latent or an Observed; got {term!r:.80}")
        self._symbols = collect_symbols(
            expression for term in terms for expression in (term.residual, *term.cov.expressions)
        )
        terms_by_name = _index_terms(terms)
        self.latents = self._select_symbols(Latent)
        self.parameters = self._select_symbols(Parameter)
        self.known_values: dict[str, Value] = {
            name: symbol.value for name, symbol in self._select_symbols(Observed).items()
        }
        if undefined_names := set(self._symbols) - {*terms_by_name, *self.parameters, *self.known_values}:
            raise InputError(f"{', '.join(sorted(undefined_names))} has no distribution: add a Normal for it")
        self.terms = _sort_topologically(terms_by_name)

    def __getstate__(self) -> dict[str, object]:
        """Omit derived caches from pickles, and from the copies that ``given`` and ``with_means`` modify."""
        return {name: value for name, value in vars(self).items() if name not in _DERIVED_ATTRIBUTES}

    def _select_symbols[SymbolType: Symbol](self, symbol_class: type[SymbolType]) -> dict[str, SymbolType]:
        return {name: symbol for name, symbol in self._symbols.items() if isinstance(symbol, symbol_class)}

    @property
    def free_parameters(self) -> dict[str, Parameter]:
        """The parameters that have a prior, and are therefore inferred, by name."""
        return {name: parameter for name, parameter in self.parameters.items() if parameter.prior is not None}

    @property
    def observed(self) -> list[str]:
        """The names of the data, which are the observed fields that have a distribution."""
        return [name for name in self.terms if isinstance(self._symbols[name], Observed)]

    @property
    def defaults(self) -> dict[str, Value]:
        """The default value of each of ``parameters`` by name, on ``device``."""
        return {name: self._to_device(parameter.default) for name, parameter in self.parameters.items()}

    @property
    def reference_values(self) -> dict[str, Value]:
        """The values at which approximations are built, which are zero latent fields and the defaults."""
        zero_fields = {name: latent.space.zeros() for name, latent in self.latents.items()}
        return zero_fields | self.defaults | self.known_values

    @property
    def device(self) -> Backend:
        """The backend that stores the fields, the parameter values and the densities."""
        return next(iter(self.terms.values())).space.grid.device

    def _to_device(self, value: Value) -> Value:
        return value if isinstance(value, Field) else self.device.asarray(value)[()]

    @cached_property
    def _log_prior(self) -> Operand:
        return sum(
            apply_rule(LogPrior(parameter.prior, len(parameter.shape)), parameter)
            for parameter in self._select_symbols(Parameter).values()
            if parameter.prior is not None
        )

    @cached_property
    def log_density(self) -> Operand:
        """The expression for the normalized log density, with ``known_values`` substituted."""
        total = sum(term.log_density for term in self.terms.values()) + self._log_prior
        return substitute([total], self.known_values)[0]

    @cached_property
    def _program(self) -> Program:
        return Program(self.log_density, *substitute([self._log_prior], self.known_values))

    def validate_values(self, values: Mapping[str, Value]) -> dict[str, Value]:
        """Validate values against their symbols.

        Args:
            values: Fields and parameter values by name.

        Returns:
            The values by name, with parameter values converted to float64 on ``device``.

        Raises:
            InputError: If a name is unknown, a value is invalid for its symbol, or the batch shapes do not
                broadcast.
        """
        if unknown_names := [name for name in values if name not in self._symbols]:
            raise InputError(
                f"the posterior has no {', '.join(unknown_names)}; its symbols are {', '.join(self._symbols)}"
            )
        validated = {
            name: self._to_device(self._symbols[name].validate_value(value))  # type: ignore[attr-defined]
            for name, value in values.items()
        }
        self.batch_shape(validated)  # raises if the batch shapes do not broadcast
        return validated

    def _linearize(
        self, values: Mapping[str, Value], gradient_names: list[str]
    ) -> tuple[Array, Callable[[Value], dict[str, Value]]]:
        if overrides := {name: value for name, value in values.items() if name in self.known_values}:
            other_values = {name: value for name, value in values.items() if name not in overrides}
            return self.given(**overrides)._linearize(other_values, gradient_names)
        values = self.defaults | self.validate_values(values)
        outputs, compute_gradients = self._program.linearize(values, gradient_names)
        log_density, log_prior = map(self.device.asarray, outputs)
        # Outside a prior the other terms may be NaN.
        log_density = np.where(log_prior == -np.inf, -np.inf, log_density)[()]
        if np.isnan(log_density).any():
            raise InputError(
                "the log density is undefined at these values: a variance is not positive, or a field "
                "contains NaN"
            )
        return log_density, compute_gradients

    def logpdf(self, /, **values: Value) -> Array:
        """Compute the normalized log density of the data, the latent fields and the parameters.

        Args:
            **values: The value of every latent field, and of any parameters, by name. Other parameters have
                their defaults. A value for an observed or fixed symbol overrides its known value.

        Returns:
            One float64 number per batch element, on ``device``. It is ``-inf`` outside a prior.

        Raises:
            InputError: If a latent field has no value, a name or value is invalid, or the density is NaN
                because a variance is not positive or a field contains NaN.
        """
        return self._linearize(values, [])[0]

    def gradient(self, /, **values: Value) -> dict[str, Value]:
        """Compute the gradient of ``logpdf`` with respect to every latent field and parameter.

        Args:
            **values: As in ``logpdf``.

        Returns:
            The gradients by name, for each batch element separately: a field for a latent field, and an array
            of shape ``(*batch_shape, *parameter.shape)`` for a parameter.

        Raises:
            InputError: As in ``logpdf``.
        """
        return self.logpdf_and_gradient(**values)[1]

    def logpdf_and_gradient(self, /, **values: Value) -> tuple[Array, dict[str, Value]]:
        """Compute ``logpdf`` and ``gradient`` together, at the cost of the gradient alone.

        Args:
            **values: As in ``logpdf``.

        Returns:
            The log density and the gradients by name.

        Raises:
            InputError: As in ``logpdf``.
        """
        log_density, compute_gradients = self._linearize(values, [*self.latents, *self.parameters])
        return log_density, compute_gradients(np.ones_like(log_density))

    def chi_squared(self, /, **values: Value) -> dict[str, Array]:
        """Compute the chi-squared of each field about its mean.

        Args:
            **values: As in ``logpdf``.

        Returns:
            One number per batch element for each of ``terms``, by name. Its expectation for a simulation is
            ``terms[name].mode_count``.

        Raises:
            InputError: If a latent field has no value, or a name or value is invalid.
        """
        values = self.defaults | self.known_values | self.validate_values(values)
        program = Program(*(term.chi_squared for term in self.terms.values()))
        return dict(zip(self.terms, program.evaluate(values), strict=True))

    def given(self, /, **values: Value) -> "Posterior":
        """Condition on the values of some symbols.

        Subexpressions that depend only on known values, such as a lensed field, are then evaluated once for
        all later calls. The density is not renormalized.

        Args:
            **values: The fields and parameter values to fix, by name.

        Returns:
            A posterior of the remaining latent fields and parameters.

        Raises:
            InputError: If a name or value is invalid.
        """
        fixed_values = {name: freeze_array(value) for name, value in self.validate_values(values).items()}
        conditional = copy.copy(self)
        conditional.known_values = self.known_values | fixed_values
        conditional.latents = {name: latent for name, latent in self.latents.items() if name not in values}
        conditional.parameters = {
            name: parameter for name, parameter in self.parameters.items() if name not in values
        }
        return conditional

    def with_means(self, transform: Callable[[Operand], Operand]) -> "Posterior":
        """Replace the mean of every term.

        Args:
            transform: Maps a term's mean, or None for a zero mean, to a new mean with the same symbols.

        Returns:
            A posterior with the new means, and the same covariances and known values.
        """
        posterior = copy.copy(self)
        posterior.terms = {
            name: Normal(term.variable, mean=transform(term.mean), cov=term.cov)
            for name, term in self.terms.items()
        }
        return posterior

    def with_data(self, /, **fields: Field) -> "Posterior":
        """Replace the values of observed fields.

        Args:
            **fields: The new data by name. A batch of data gives a batch of independent posteriors.

        Returns:
            A posterior of the same model with the new data.

        Raises:
            InputError: If a name belongs to no ``Observed``, or a field has another grid or spin or is
                not finite.
        """
        observed_symbols = self._select_symbols(Observed)
        if invalid_names := [name for name in fields if name not in observed_symbols]:
            raise InputError(
                f"{', '.join(invalid_names)} is not observed; the data are {', '.join(observed_symbols)}"
            )
        return self.given(**fields)

    def simulate(
        self, rng: np.random.Generator | int | None, /, batch: tuple[int, ...] = (), **values: Value
    ) -> dict[str, Value]:
        """Draw the latent fields and the data from the model, at fixed parameters.

        Args:
            rng: A NumPy generator, which is advanced, or a seed. None gives an unseeded draw.
            batch: The batch shape of independent simulations. It broadcasts with the values' batches.
            **values: Parameter values, and fields to use instead of drawing them, by name. Other parameters
                have their defaults, and are not drawn from their priors.

        Returns:
            The value of every symbol by name. Data are drawn anew unless they are in ``values``, and symbols
            that ``given`` has fixed keep their values.

        Raises:
            InputError: If a name or value is invalid, or the batch shapes do not broadcast.
        """
        rng = np.random.default_rng(rng)
        data_names = self.observed
        fixed_values = {name: value for name, value in self.known_values.items() if name not in data_names}
        simulation = self.defaults | fixed_values | self.validate_values(values)
        batch = broadcast_batch_shapes(batch, self.batch_shape(simulation))
        for name, term in self.terms.items():
            if name in simulation:
                continue
            mean, *cov_arguments = substitute([term.mean, *term.cov.expressions], simulation)
            term_batch = batch if mean is None else broadcast_batch_shapes(batch, mean.batch_shape)
            residual = term.cov.bind(iter(cov_arguments)).sample(rng, term_batch, term.space)
            simulation[name] = residual if mean is None else mean + residual
        return simulation

    def batch_shape(self, values: Mapping[str, Value]) -> tuple[int, ...]:
        """Broadcast the batch shapes of some values.

        Args:
            values: Fields and arrays by symbol name, as ``validate_values`` returns them.

        Returns:
            The common batch shape.

        Raises:
            InputError: If the batch shapes do not broadcast.
        """
        shapes = []
        for name, value in values.items():
            if isinstance(value, Field):
                shapes.append(value.batch_shape)
            else:
                shapes.append(value.shape[: value.ndim - len(self._symbols[name].shape)])
        return broadcast_batch_shapes(*shapes)

    def to_latex(self) -> str:
        """Return the model as a LaTeX ``aligned`` environment, with one line per distribution."""
        term_pairs = [(term.variable, term) for term in self.terms.values()]
        prior_pairs = [(parameter, parameter.prior) for parameter in self.free_parameters.values()]
        body = r" \\ ".join(
            rf"{format_latex(symbol)} &\sim {format_latex(distribution)}"
            for symbol, distribution in [*term_pairs, *prior_pairs]
        )
        return rf"\begin{{aligned}} {body} \end{{aligned}}"

    def _repr_latex_(self) -> str:
        return f"$${self.to_latex()}$$"

    def __repr__(self) -> str:
        unknown_names = ", ".join([*self.latents, *self.free_parameters])
        known_names = ", ".join(self.known_values)
        return f"<Posterior of {unknown_names or 'nothing'} given {known_names or 'nothing'}>"
