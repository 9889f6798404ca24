"""The settings of an MCMC run: their limits, their defaults, and the values that a checkpoint fixes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fieldlens.argument_checks import require_choice, require_number_or_none
from fieldlens.backends import Backend
from fieldlens.errors import InputError
from fieldlens.inference.mcmc.adaptive_hmc import AdaptiveHmcSampler
from fieldlens.inference.mcmc.gibbs import GibbsSampler
from fieldlens.inference.mcmc.sampler import Sampler

SAMPLERS_BY_METHOD: dict[str, type[Sampler]] = {"auto": AdaptiveHmcSampler, "paper": GibbsSampler}

DEFAULT_ESS = 200
DEFAULT_THIN = 10
MAX_CHAINS = 1024
MAX_DEFAULT_CHAINS = 8
MAX_ITERATIONS = 1_000_000
_DEFAULT_GPU_CHAINS = 32
# The version of the mixed variables' definition. A stored position is valid only under the same version.
_MIXING_VERSION = 2


@dataclass(frozen=True)
class RunSettings:
    """The settings that a resumed run must share. The attribute names are the keys in a checkpoint.

    Attributes:
        chains, seed, warmup, thin, method: The arguments of ``sample``, with defaults resolved.
        groups: The number of chain states. Each contains one chain or, on a GPU, a batch of chains.
        mixing: The version of the mixed variables.
        backend: The name of the backend.
    """

    chains: int
    groups: int
    seed: int
    warmup: int
    thin: int
    mixing: int
    method: str
    backend: str


def validate_sample_arguments(
    chains: int | None,
    ess: int | None,
    steps: int | None,
    seed: int | None,
    method: str,
    thin: int | None,
    warmup: int | None = None,
) -> None:
    """Raise ``InputError`` if any of these arguments of ``sample`` is invalid."""
    require_number_or_none("chains", chains, 1, MAX_CHAINS)
    require_number_or_none("ess", ess, 1, MAX_ITERATIONS)
    require_number_or_none("steps", steps, 1, MAX_ITERATIONS)
    require_number_or_none("thin", thin, 0, MAX_ITERATIONS)
    require_number_or_none("warmup", warmup, 0, MAX_ITERATIONS)
    require_number_or_none("seed", seed, 0)
    if ess is not None and steps is not None:
        raise InputError(f"specify ess or steps, not both; got ess={ess} and steps={steps}")
    require_choice("method", method, SAMPLERS_BY_METHOD)


def collect_requested_settings(method: str, device: Backend, **counts: int | None) -> dict[str, Any]:
    """Return the settings that a call specifies, by name. ``counts`` that are None are omitted."""
    specified_counts = {name: int(count) for name, count in counts.items() if count is not None}
    return specified_counts | {"method": method, "backend": device.name, "mixing": _MIXING_VERSION}


def resolve_settings(requested: Mapping[str, Any], device: Backend, worker_count: int) -> RunSettings:
    """Return the settings of a new run, with defaults for those that ``requested`` omits."""
    if device.batches_chains:
        chain_count = requested.get("chains", _DEFAULT_GPU_CHAINS)
        # Each GPU runs one batch of chains, and the batches must have equal sizes.
        group_count = max(count for count in range(1, worker_count + 1) if chain_count % count == 0)
    else:
        chain_count = requested.get("chains", min(max(worker_count, 2), MAX_DEFAULT_CHAINS))
        group_count = chain_count
    defaults = {
        "chains": chain_count,
        "groups": group_count,
        "seed": int(np.random.default_rng().integers(2**63)),
        "warmup": SAMPLERS_BY_METHOD[requested["method"]].default_warmup,
        "thin": DEFAULT_THIN,
    }
    return RunSettings(**{**defaults, **requested})
