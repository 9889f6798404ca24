"""The parameters of the standard survey model: their defaults, priors and validation."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fieldlens.errors import InputError
from fieldlens.expressions import Expression
from fieldlens.fields import convert_quantity
from fieldlens.model import Gaussian, Parameter, Uniform
from fieldlens.model.priors import Prior
from fieldlens.theory.spectrum import SPECTRUM_NAMES
from fieldlens.theory.spectrum_derivatives import COSMOLOGICAL_PARAMETERS

type VectorParameter = Sequence[float] | np.ndarray | Expression


class ParameterDefinition(NamedTuple):
    """The default and the prior of a parameter, or of each entry of a vector parameter."""

    default: float
    prior: Prior


PARAMETERS = {
    "A_phi": ParameterDefinition(1.0, Uniform(0.0, 3.0)),
    "P_cal": ParameterDefinition(1.0, Uniform(0.5, 1.5)),
    "psi_pol_deg": ParameterDefinition(0.0, Uniform(-5.0, 5.0)),
    "eps_Q": ParameterDefinition(0.0, Uniform(-0.1, 0.1)),
    "eps_U": ParameterDefinition(0.0, Uniform(-0.1, 0.1)),
    "beta": ParameterDefinition(0.0, Gaussian()),
    "A_f": ParameterDefinition(1.0, Uniform(0.25, 2.25)),
    "delta_A_L": ParameterDefinition(0.0, Uniform(-2.0, 2.0)),
    "r": ParameterDefinition(0.0, Uniform(0.0, 1.0)),
    "A_fg": ParameterDefinition(1.0, Uniform(0.0, 5.0)),
    **{
        f"A_{name}": ParameterDefinition(1.0, Uniform(-1.0 if name == "TE" else 0.0, 5.0))
        for name in SPECTRUM_NAMES
    },
    **{
        name: ParameterDefinition(fiducial, Uniform(fiducial - half_width, fiducial + half_width))
        for name, (fiducial, half_width) in COSMOLOGICAL_PARAMETERS.items()
    },
}
SYSTEMATICS = ("P_cal", "psi_pol_deg", "beta", "A_f", "eps_Q", "eps_U")
LEAKAGE_PARAMETERS = ("eps_Q", "eps_U")
# What one entry of each vector parameter scales.
VECTOR_PARAMETERS = {"beta": "error mode of the beam"} | {
    f"A_{name}": f"band of {name}" for name in SPECTRUM_NAMES
}
# The only combination that the data measure, for each pair of parameters.
DEGENERATE_PAIRS = {
    ("A_f", "P_cal"): "P_cal² A_f",
    ("A_phi", "A_PP"): "their product",
    ("r", "A_BB"): "their product",
    ("A_f", "logA"): "their product",
}
# At r = 0 the unlensed CMB has no B modes, so an optimizer or a chain that starts there cannot move.
_INITIAL_R = 0.02


def is_active(parameter: float | VectorParameter) -> bool:
    """Return whether a parameter is symbolic, or fixed at a nonzero value."""
    return isinstance(parameter, Expression) or bool(np.any(parameter))


def require_samplable(names: Collection[str], has_t_and_p: bool = False) -> None:
    """Reject unknown names and degenerate pairs. With T and P, T measures A_f independently of P_cal."""
    if unknown := [name for name in names if name not in PARAMETERS]:
        raise InputError(f"cannot sample {', '.join(unknown)}; choose from: {', '.join(PARAMETERS)}")
    for (first, second), combination in DEGENERATE_PAIRS.items():
        if first in names and second in names and not (has_t_and_p and second == "P_cal"):
            raise InputError(
                f"the data measure only {combination}, so sample one of {second} and {first}, not both"
            )


def resolve_parameter_values(overrides: Mapping[str, Any], lengths: Mapping[str, int]) -> dict[str, Any]:
    """Return the validated override or the default of every parameter, as a float or a list of floats.

    Args:
        overrides: Values by parameter name.
        lengths: The length of each vector parameter. The default length is 0.
    """
    if unknown := [name for name in overrides if name not in PARAMETERS]:
        raise InputError(f"there is no parameter {', '.join(unknown)}; choose from: {', '.join(PARAMETERS)}")
    values: dict[str, Any] = {name: definition.default for name, definition in PARAMETERS.items()}
    for name in VECTOR_PARAMETERS:
        values[name] = [values[name]] * lengths.get(name, 0)
    for name, value in overrides.items():
        values[name] = _validate_value(name, value, np.shape(values[name]))
    return values


def _validate_value(name: str, value: object, shape: tuple[int, ...]) -> float | list[float]:
    units = ["deg"] if name == "psi_pol_deg" else []
    array = np.asarray(convert_quantity(value, name, *units))
    if array.dtype.kind not in "iuf" or array.shape != shape:
        expected = f"{shape[0]} numbers, one for each {VECTOR_PARAMETERS[name]}" if shape else "a number"
        raise InputError(f"{name} must be {expected}; got {value!r:.80}")
    prior = PARAMETERS[name].prior
    if not math.isfinite(np.sum(prior.logpdf(array))):
        raise InputError(f"{name} = {value} is outside its prior, {prior}")
    return array.astype(float).tolist()


def create_parameter_symbols(
    values: Mapping[str, Any], sample: Collection[str], prior_overrides: Mapping[str, Prior]
) -> dict[str, Any]:
    """Return ``values`` with a ``Parameter`` in place of each value whose name is in ``sample``."""
    if "beta" in sample and not values["beta"]:
        raise InputError(
            "cannot sample beta, since the beam has no error modes: provide a table or a covariance"
        )
    for name in sample:
        if name in VECTOR_PARAMETERS and not values[name]:
            raise InputError(
                f"cannot sample {name}, since {name.removeprefix('A_')} has no bands: "
                "set their edges in bandpowers"
            )
    parameters = dict(values)
    if "r" in sample and not values["r"]:
        parameters["r"] = _INITIAL_R
    for name, value in parameters.items():
        if name in sample:
            prior = prior_overrides.get(name, PARAMETERS[name].prior)
            parameters[name] = Parameter(name, value, prior, np.shape(value))
    return parameters
