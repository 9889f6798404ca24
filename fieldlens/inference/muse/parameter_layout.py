"""Named scalar and vector parameters as one flat vector of entries."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from fieldlens.inference.postprocessing.diagnostics import split_into_scalars
from fieldlens.model import Parameter


class ParameterLayout:
    """The order of the entries of ``parameters``. Methods that use priors need one for every parameter.

    Attributes:
        entry_names: The name of each entry, such as ``"A_phi"`` or ``"A_PP[0]"``.
    """

    def __init__(self, parameters: Mapping[str, Parameter]) -> None:
        self._parameters = parameters
        self._shapes = {name: parameter.shape for name, parameter in parameters.items()}
        self._priors = {
            name: parameter.prior for name, parameter in parameters.items() if parameter.prior is not None
        }
        single_draws = {name: np.zeros((1, 1, *shape)) for name, shape in self._shapes.items()}
        self.entry_names = list(split_into_scalars(single_draws))

    def flatten(self, values: Mapping[str, ArrayLike]) -> np.ndarray:
        """Concatenate the values of the parameters into one vector."""
        return np.concatenate([np.ravel(values[name]) for name in self._shapes])

    def unflatten(self, vector: np.ndarray) -> dict[str, np.ndarray]:
        """Invert ``flatten`` along the last axis of ``vector``."""
        values = {}
        start = 0
        for name, shape in self._shapes.items():
            stop = start + math.prod(shape)
            values[name] = vector[..., start:stop].reshape(vector.shape[:-1] + shape)[()]
            start = stop
        return values

    @property
    def is_vector_entry(self) -> np.ndarray:
        """For each entry, whether it belongs to a vector parameter such as a set of bandpowers."""
        return self.flatten({name: np.full(shape, bool(shape)) for name, shape in self._shapes.items()})

    @property
    def bounds(self) -> np.ndarray:
        """The lower and the upper limit of each entry's prior, of shape ``(2, entry_count)``."""
        rows = []
        for coordinate in (-np.inf, np.inf):
            limits = {
                name: prior.from_unbounded(np.full(self._shapes[name], coordinate))[0]
                for name, prior in self._priors.items()
            }
            rows.append(self.flatten(limits))
        return np.array(rows)

    def clip_defaults(self, max_coordinate: float) -> np.ndarray:
        """Return the default values, with their unbounded coordinates limited to ``max_coordinate``."""
        values = {}
        for name, prior in self._priors.items():
            coordinate = prior.to_unbounded(self._parameters[name].default)
            values[name] = prior.from_unbounded(np.clip(coordinate, -max_coordinate, max_coordinate))[0]
        return self.flatten(values)

    def compute_jacobian(self, point: np.ndarray) -> np.ndarray:
        """Return the derivative of each entry with respect to its unbounded coordinate, at ``point``."""
        values = self.unflatten(point)
        derivatives = {}
        for name, prior in self._priors.items():
            derivative = prior.from_unbounded(prior.to_unbounded(values[name]))[1]
            derivatives[name] = np.broadcast_to(derivative, self._shapes[name])
        return self.flatten(derivatives)

    def compute_prior_gradient(self, point: np.ndarray) -> np.ndarray:
        """Return the gradient of the log prior at ``point``."""
        values = self.unflatten(point)
        return self.flatten(
            {name: prior.differentiate_logpdf(values[name]) for name, prior in self._priors.items()}
        )
