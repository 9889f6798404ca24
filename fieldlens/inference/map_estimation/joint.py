"""The joint maximum a posteriori (MAP) estimate of the latent fields."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from fieldlens.backends import Array
from fieldlens.errors import InputError
from fieldlens.fields import Basis, Field
from fieldlens.inference.map_estimation.checkpointing import (
    LbfgsCheckpoint,
    maximize_with_checkpoint,
    open_map_store,
)
from fieldlens.inference.map_estimation.lbfgs import MAX_STEPS, LbfgsOptimizer
from fieldlens.inference.map_estimation.preconditioner import HessianPreconditioner
from fieldlens.inference.mixed_space.lensing_tolerance import adapt_lensing_tolerance
from fieldlens.inference.mixed_space.log_density import EvaluatedPoint, TargetDensity
from fieldlens.inference.mixed_space.reparametrization import Mixing
from fieldlens.io.paths import PathLike
from fieldlens.model import Posterior
from fieldlens.operators import Operator
from fieldlens.runtime import create_progress_bar, handle_interrupts

DEFAULT_TOLERANCE = 3e-3


class MapEstimate(dict[str, Field]):
    """The latent fields of a MAP estimate by name, in pixel space.

    Attributes:
        log_densities: The log posterior at each iterate, up to a constant, of shape
            ``(iterate_count, *batch_shape)``.
    """

    log_densities: np.ndarray

    @classmethod
    def from_point(cls, target: TargetDensity, point: EvaluatedPoint, log_densities: Sequence[Array]) -> Self:
        """Collect the unmixed fields at ``point``."""
        estimate = cls({name: point.values[name].to(Basis.STOKES_MAP) for name in target.posterior.latents})
        estimate.log_densities = target.device.to_host(np.stack(log_densities))
        return estimate


def adapt_lensing_to_tolerance(posterior: Posterior, tolerance: float) -> Posterior:
    """Make the lensing flows accurate enough that their error moves a MAP estimate by under ``tolerance``."""
    if not tolerance > 0:
        raise InputError(f"tolerance must be positive; got {tolerance}")
    mode_count = sum(latent.space.dimension for latent in posterior.latents.values())
    return adapt_lensing_tolerance(posterior, min(1.0, tolerance * math.sqrt(mode_count)))


def fix_parameters(posterior: Posterior, values: Mapping[str, Field | ArrayLike]) -> Posterior:
    """Condition ``posterior`` on ``values``, and on the default of every other parameter."""
    posterior = posterior.given(**posterior.defaults | dict(values))
    if not posterior.latents:
        raise InputError("a MAP estimate needs a latent field, but every field of the posterior has a value")
    return posterior


def joint_map(
    posterior: Posterior,
    /,
    *,
    tolerance: float = DEFAULT_TOLERANCE,
    max_steps: int = MAX_STEPS,
    mixing: Mixing | None = None,
    preconditioner: Operator | None = None,
    out: PathLike | None = None,
    progress: bool = False,
    **values: Field | ArrayLike,
) -> MapEstimate:
    """Compute the joint maximum a posteriori (MAP) estimate of the latent fields.

    The optimizer is preconditioned L-BFGS in the mixed variables. All parameters are fixed, since their joint
    MAP is not a useful estimate of them. A mask adds a mean field to the estimate of the potential, which
    ``marginal_map`` subtracts.

    Args:
        posterior: The model and its data. Each batch element converges independently.
        tolerance: The estimated RMS distance from the exact MAP at which to stop, in posterior standard
            deviations per mode.
        max_steps: The maximum number of L-BFGS steps.
        mixing: Overrides the mixed variables, which affect the rate of convergence.
        preconditioner: The preconditioner of the final Wiener filter; see ``wiener_filter``.
        out: A directory for checkpoints, from which the same call resumes.
        progress: Whether to show a progress bar.
        **values: Values of parameters, in place of their defaults, or of fields that are to stay fixed.

    Returns:
        A dict of the latent fields by name, in pixel space and with the batch shape of the data. For a
        ``Survey`` they are on ``survey.sky_grid``: the unlensed CMB ``"f"`` in uK, and the lensing potential
        ``"phi"`` in rad^2. Its attribute ``log_densities`` has the log posterior at each iterate, up to a
        constant.

    Raises:
        InputError: If ``tolerance`` is not positive, ``values`` fixes every latent field, or ``out`` contains
            the estimate for another model, data, mixing or tolerance.
        ConvergenceError: If a line search fails, or ``tolerance`` is not reached in ``max_steps``.
    """
    posterior = adapt_lensing_to_tolerance(fix_parameters(posterior, values), tolerance)
    target = TargetDensity(posterior, mixing or Mixing(), preconditioner)
    origin = target.build_origin()
    optimizer = LbfgsOptimizer(target, HessianPreconditioner(target, origin))
    checkpoint = None
    if out is not None:
        store = open_map_store(out, "joint", target, optimizer.preconditioner.mass, origin, tolerance)
        checkpoint = LbfgsCheckpoint(store, "joint-search", target)
    with (
        nullcontext() if checkpoint is None else handle_interrupts(),
        create_progress_bar("joint MAP", None, progress) as progress_bar,
    ):
        point = maximize_with_checkpoint(
            optimizer,
            origin,
            tolerance,
            checkpoint,
            is_origin=True,
            max_steps=max_steps,
            progress_bar=progress_bar,
        )
    for name in target.variables.conditionals:
        point = optimizer.evaluate(target.solve_conditional(point, name, None))
    return MapEstimate.from_point(target, point, [*optimizer.log_densities, point.log_density])
