"""The directory in which an MCMC run stores its checkpoints and its chain."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from fieldlens.backends import use_plans
from fieldlens.errors import InputError
from fieldlens.inference.mcmc.chain_assembly import assemble_chain
from fieldlens.inference.mcmc.chain_runner import ChainRunner
from fieldlens.inference.mcmc.run_state import RunState, compute_signature, initialize_chains
from fieldlens.inference.mcmc.sampler import Sampler
from fieldlens.inference.mcmc.serialization import Tree, deserialize_run, serialize_run
from fieldlens.inference.mcmc.settings import RunSettings
from fieldlens.io.chains.zarr_store import ChainStore
from fieldlens.runtime import CheckpointStore, lock_directory
from fieldlens.runtime.checkpoint_timer import CheckpointTimer
from fieldlens.runtime.fingerprint import Tolerance, verify_fingerprint

CHAIN_STORE_NAME = "chain.zarr"
CHECKPOINT_DIRECTORY_NAME = "checkpoints"

# Relative and, for the log density, also absolute per degree of freedom.
_SIGNATURE_TOLERANCE = 1e-6
_FINGERPRINT_DESCRIPTIONS = {
    "mixing": "the version of the mixed variables",
    "signature": (
        "the model, the data or the mixing, or was made by an earlier release whose posterior has since been "
        "corrected (see CHANGELOG.md)"
    ),
}


class RunStorage:
    """The checkpoints of a run, and its chain store, which is rewritten from them except for field samples.

    Raises:
        InputError: If ``directory`` contains a chain store that does not belong to its checkpoint.
    """

    def __init__(self, directory: Path) -> None:
        self.chain_store = ChainStore(directory / CHAIN_STORE_NAME)
        self._subject = f"{directory}: the stored run"
        self._checkpoints = CheckpointStore(directory / CHECKPOINT_DIRECTORY_NAME)
        self._checkpoint: Tree | None = self._checkpoints.load()
        if self._checkpoint is not None:
            self.chain_store.require_matching_seed(self._checkpoint["settings"]["seed"])
        elif os.path.lexists(self.chain_store.path):
            raise InputError(
                f"{self.chain_store.path}: exists without a checkpoint to resume from; "
                "choose another output directory"
            )
        self._timer = CheckpointTimer(is_initially_due=True)

    def load_settings(self, requested: Mapping[str, Any]) -> RunSettings | None:
        """Return the stored settings, if any. Raises ``InputError`` if they differ from ``requested``."""
        if self._checkpoint is None:
            return None
        stored = self._checkpoint["settings"]
        verify_fingerprint(
            stored, {**stored, **requested}, self._subject, descriptions=_FINGERPRINT_DESCRIPTIONS
        )
        return RunSettings(**stored)

    def load_state(self, sampler: Sampler, seed: int) -> RunState | None:
        """Return the stored state, if any. Raises ``InputError`` if it belongs to another posterior."""
        if self._checkpoint is None:
            return None
        with use_plans(tuple(self._checkpoint["plans"])):
            (initial_state,) = initialize_chains(sampler, seed, 1)
            signature = compute_signature(sampler.target, initial_state)
        absolute_tolerances = np.zeros(len(signature))
        absolute_tolerances[0] = _SIGNATURE_TOLERANCE * sampler.target.dimension
        verify_fingerprint(
            {"signature": self._checkpoint["signature"]},
            {"signature": None if np.isnan(signature).any() else signature},  # NaN identifies no posterior
            self._subject,
            tolerances={"signature": Tolerance(_SIGNATURE_TOLERANCE, absolute_tolerances)},
            descriptions=_FINGERPRINT_DESCRIPTIONS,
        )
        return deserialize_run(self._checkpoint, sampler.target)

    def reserve_samples(self, sampler: Sampler, settings: RunSettings, draw_count: int) -> None:
        """Allocate the field samples of ``draw_count`` draws per chain in the chain store."""
        if settings.thin == 0 or draw_count < settings.thin:
            return
        batch_shape = (settings.chains, *sampler.data_batch_shape)
        shapes_and_dtypes = {
            name: ((*batch_shape, *latent.space.map_shape), latent.space.grid.dtype)
            for name, latent in sampler.posterior.latents.items()
        }
        draw_indices = np.arange(settings.thin - 1, draw_count, settings.thin)
        self.chain_store.reserve_samples(shapes_and_dtypes, len(sampler.data_batch_shape), draw_indices)

    def is_checkpoint_due(self) -> bool:
        return self._timer.is_due()

    def save(self, runner: ChainRunner, settings: RunSettings, attributes: Mapping[str, object]) -> None:
        """Write a checkpoint and then, once every chain has a draw, the chain with these ``attributes``."""
        with self._timer.measure_save():
            self._checkpoints.save(serialize_run(runner.state, settings))
            if min(runner.draw_counts) > 0:
                self.chain_store.write(assemble_chain(runner.sampler, runner.state.records, attributes))


@contextmanager
def open_run_storage(directory: Path) -> Iterator[RunStorage]:
    """Lock ``directory`` against other runs, and load its latest valid checkpoint."""
    with lock_directory(directory / CHECKPOINT_DIRECTORY_NAME):
        yield RunStorage(directory)
