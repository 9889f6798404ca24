"""``sample``: runs MCMC chains until they reach an effective sample size (ESS) or a fixed length."""

import math
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING

import numpy as np

from fieldlens.backends import NO_PLANS, use_plans
from fieldlens.backends.threads import choose_thread_count
from fieldlens.errors import ConvergenceWarning, InputError
from fieldlens.inference.mcmc.chain_assembly import assemble_chain, collect_draws
from fieldlens.inference.mcmc.chain_record import DerivedFunction
from fieldlens.inference.mcmc.chain_runner import ChainRunner
from fieldlens.inference.mcmc.checkpointing import RunStorage, open_run_storage
from fieldlens.inference.mcmc.convergence import (
    MIN_DRAW_COUNT,
    Diagnostics,
    describe_nonconvergence,
    diagnose_chains,
)
from fieldlens.inference.mcmc.run_state import initialize_run
from fieldlens.inference.mcmc.settings import (
    DEFAULT_ESS,
    SAMPLERS_BY_METHOD,
    RunSettings,
    collect_requested_settings,
    resolve_settings,
    validate_sample_arguments,
)
from fieldlens.inference.mixed_space.reparametrization import Mixing
from fieldlens.io.chains.datatree import read_chain
from fieldlens.io.paths import PathLike, as_path
from fieldlens.model import Posterior
from fieldlens.operators import Operator
from fieldlens.runtime import Workers, create_progress_bar, handle_interrupts, open_workers

if TYPE_CHECKING:
    import xarray
    from tqdm import tqdm

# A run stops without converging after this many draws per requested effective sample, but no earlier than
# at _MIN_DRAW_LIMIT draws per chain.
_MAX_DRAWS_PER_EFFECTIVE_SAMPLE = 200
_MIN_DRAW_LIMIT = 2000
# A run of a fixed length has no target ESS, but counts as converged only with this ESS per chain.
_MIN_ESS_PER_CHAIN = 10


class _SamplingRun:
    """One call of ``sample``: advances the chains, shows progress, tests convergence and saves checkpoints.

    ``check_interrupt`` raises if the process has received a stop signal.
    """

    def __init__(
        self,
        runner: ChainRunner,
        settings: RunSettings,
        storage: RunStorage | None,
        *,
        core_count: int,
        check_interrupt: Callable[[], None],
        require_map_convergence: bool,
        show_progress: bool,
    ) -> None:
        self._runner = runner
        self._sampler = runner.sampler
        self._settings = settings
        self._storage = storage
        self._core_count = core_count
        self._check_interrupt = check_interrupt
        self._require_map_convergence = require_map_convergence
        self._show_progress = show_progress
        self._map_attributes: dict[str, float] = {}
        self._is_converged = False

    @property
    def _attributes(self) -> dict[str, object]:
        """The attributes of the chain's ``DataTree``."""
        return {
            "method": self._settings.method,
            "warmup": self._settings.warmup,
            "backend": self._settings.backend,
            **{f"seconds_{stage}": seconds for stage, seconds in self._runner.state.seconds.items()},
            **self._map_attributes,
            "seed": str(self._settings.seed),
            "converged": int(self._is_converged),
            "cores": self._core_count,
        }

    def run_chains(self, target_ess: int, draw_count: int | None) -> str:
        """Run to ``draw_count`` draws or, if that is None, to ``target_ess``. Saves on any exit.

        Returns:
            The reason why the chains have not converged, or an empty string if they have.
        """
        runner = self._runner
        try:
            self._run_warmup()
            with create_progress_bar("sampling", None, self._show_progress, min(runner.draw_counts)) as bar:
                if draw_count is None:
                    self._sample_until_converged(target_ess, bar)
                else:
                    self._sample_to_length(max(draw_count, *runner.draw_counts), bar)
            final_count = min(runner.draw_counts)
            failure_reason = describe_nonconvergence(
                self._diagnose_draws(final_count, target_ess), final_count
            )
            self._is_converged = not failure_reason
        finally:
            self._save_checkpoint()
        return failure_reason

    def build_result(self) -> "xarray.DataTree":
        """Return the chain: from its store, which also has the field samples, if there is one."""
        if self._storage:
            return read_chain(self._storage.chain_store.path)
        return assemble_chain(self._sampler, self._runner.state.records, self._attributes)

    def _save_checkpoint(self) -> None:
        if self._storage:
            self._storage.save(self._runner, self._settings, self._attributes)

    def _advance_chains(self, iteration_count: int, bar: "tqdm", bar_offset: int) -> None:
        """Run to ``iteration_count`` iterations. ``bar`` counts the iterations after ``bar_offset``."""

        def report_progress() -> None:
            self._check_interrupt()
            completed_count = min(*self._runner.iteration_counts, iteration_count) - bar_offset
            bar.update(max(0, completed_count - bar.n))
            if self._storage and self._storage.is_checkpoint_due():
                self._save_checkpoint()

        report_progress()
        self._runner.advance_chains(iteration_count, report_progress)

    def _run_warmup(self) -> None:
        warmup = self._settings.warmup
        completed_count = min(self._runner.iteration_counts)
        if completed_count < warmup:
            with create_progress_bar("warm-up", warmup, self._show_progress, completed_count) as bar:
                self._advance_chains(warmup, bar, bar_offset=0)

    def _sample_to_length(self, draw_count: int, bar: "tqdm") -> None:
        """Run until every chain has at least ``draw_count`` draws."""
        max_draw_count = max(draw_count, *self._runner.draw_counts)
        bar.total = max_draw_count
        if self._storage:
            self._storage.reserve_samples(self._sampler, self._settings, max_draw_count)
        warmup = self._settings.warmup
        self._advance_chains(warmup + draw_count, bar, bar_offset=warmup)

    def _sample_until_converged(self, target_ess: int, bar: "tqdm") -> None:
        """Extend the chains in stages that depend only on the draws, so that a resumed run repeats them."""
        chain_count = self._settings.chains
        draw_limit = max(_MIN_DRAW_LIMIT, _MAX_DRAWS_PER_EFFECTIVE_SAMPLE * target_ess // chain_count)
        draw_count = max(MIN_DRAW_COUNT, math.ceil(target_ess / chain_count))
        while True:
            self._sample_to_length(draw_count, bar)
            diagnostics = self._diagnose_draws(draw_count, target_ess)
            bar.set_postfix_str(
                "; ".join(f"{name}: {result.describe_progress()}" for name, result in diagnostics.items())
            )
            if draw_count < draw_limit and not all(result.passed for result in diagnostics.values()):
                shortfall = max(result.compute_ess_shortfall() for result in diagnostics.values())
                draw_count = min(math.ceil(draw_count * np.clip(1.05 * shortfall, 1.1, 1.5)), draw_limit)
            elif draw_count < max(self._runner.draw_counts):  # an earlier call made more draws
                draw_count = max(self._runner.draw_counts)
            else:
                return

    def _diagnose_draws(self, draw_count: int, target_ess: int) -> dict[str, Diagnostics]:
        """Return the diagnostics that the first ``draw_count`` draws must pass; record the map attributes."""
        parameters, statistics = collect_draws(self._sampler, self._runner.state.records, draw_count)
        diagnostics = diagnose_chains(parameters, statistics, self._sampler.posterior, target_ess)
        if "maps" in diagnostics:
            attributes = {"map_ess": diagnostics["maps"].ess, "map_r_hat": diagnostics["maps"].r_hat}
            self._map_attributes = {key: value for key, value in attributes.items() if math.isfinite(value)}
            if not self._require_map_convergence:
                del diagnostics["maps"]
        return diagnostics


def _count_cores(posterior: Posterior, workers: Workers, group_count: int) -> int:
    """Return the number of cores that the chains use at a time."""
    max_dimension = max(term.space.dimension for term in posterior.terms.values())
    thread_count = min(workers.threads, choose_thread_count(2 * max_dimension))
    return min(workers.count, group_count) * thread_count


def sample(
    posterior: Posterior,
    *,
    chains: int | None = None,
    ess: int | None = None,
    steps: int | None = None,
    seed: int | None = None,
    method: str = "auto",
    warmup: int | None = None,
    mixing: Mixing | None = None,
    preconditioner: Operator | None = None,
    derived: DerivedFunction | None = None,
    out: PathLike | None = None,
    thin: int | None = None,
    workers: Workers | None = None,
    progress: bool = True,
    require_map_convergence: bool = True,
) -> "xarray.DataTree":
    """Sample every latent field, and every parameter that has a prior, by MCMC.

    Args:
        posterior: Model and data. Each element of a batch of data is sampled independently.
        chains: Number of chains. The default is one per core or worker, from 2 to 8; on GPUs it is 32.
        ess: Target bulk effective sample size (ESS), by default 200. The run continues until every parameter
            has this ESS and an R-hat below 1.05. The large-scale modes of the lensing potential, or of every
            latent field in a model without exactly one lensed field, need a quarter of this ESS and an R-hat
            below 1.1. It stops regardless after ``200 * ess`` draws in total or 2000 per chain, whichever is
            more.
        steps: Fixed number of draws per chain, as an alternative to ``ess``.
        seed: Non-negative random seed. On the CPU, a seed gives the same chains with any workers.
        method: ``"auto"`` for adaptive Hamiltonian Monte Carlo (HMC), or ``"paper"`` for the Gibbs sampler of
            Millea et al. 2021.
        warmup: Number of initial iterations to discard. The default is 40, or 200 for ``"paper"``.
        mixing: Reparametrization of the fields. Affects only the convergence rate.
        preconditioner: Preconditioner of the constrained realizations; see ``wiener_filter``.
        derived: Function that maps the fields and parameters of a draw, by name, to further fields and
            numbers, by name. The chain stores the mean and variance of each field, and each number in
            ``sample_stats``.
        out: Output directory for checkpoints and ``chain.zarr``. The same call then resumes the run, and a
            larger ``ess`` or ``steps`` extends it. Omitted settings take their stored values.
        thin: Interval, in draws, between the field samples stored in ``out``. The default is 10, and 0 stores
            none.
        workers: Workers that run the chains. The default is one local process per core or GPU.
        progress: Whether to show progress bars.
        require_map_convergence: If false, the stopping rule and ``converged`` cover only the parameters.

    Returns:
        A tree in ArviZ's layout. The groups ``posterior`` (parameters) and ``sample_stats`` have the
        dimensions ``(chain, draw, ...)``. ``posterior_mean`` has each chain's mean pixels, of shape
        ``(chain, ..., ny, nx)`` and in the units of each field. ``derived`` adds ``posterior_variance``, and
        ``out`` adds the field samples as ``posterior_fields``. The attribute ``converged`` is 1 or 0, and
        ``map_ess`` and ``map_r_hat`` are the lowest ESS and the highest R-hat of the large-scale modes.

    Raises:
        InputError: If an argument is invalid, ``posterior`` has nothing to sample, or ``out`` is unwritable,
            in use, or contains a run with other settings, data or model.
        LensError: If the log density is not finite at the position of a chain.
        ConvergenceError: If the solve for a constrained realization does not converge.
        WorkerError: If a worker is lost and its task cannot be repeated.

    Warns:
        ConvergenceWarning: If the chains end without meeting the convergence criteria.

    Example:
        >>> chain = fl.sample(posterior, chains=4, ess=200, seed=1, out="run")
        >>> estimate = fl.summarize(chain)["A_phi"]
    """
    start_time = time.monotonic()
    device = posterior.device
    validate_sample_arguments(chains, ess, steps, seed, method, thin, warmup)
    if thin and out is None:
        raise InputError(f"thin={thin} requires out, the directory that stores field samples; got out=None")
    requested = collect_requested_settings(method, device, chains=chains, seed=seed, warmup=warmup, thin=thin)
    with ExitStack() as stack:
        storage = None if out is None else stack.enter_context(open_run_storage(as_path(out)))
        settings = storage.load_settings(requested) if storage else None
        if settings is None:
            settings = resolve_settings(
                requested, device, workers.count if workers else device.count_devices()
            )

        chain_batch_shape = (settings.chains // settings.groups,) if device.batches_chains else ()
        with use_plans(NO_PLANS):  # so that a resumed run builds the same sampler
            sampler_class = SAMPLERS_BY_METHOD[method]
            sampler = sampler_class(posterior, settings.warmup, mixing, preconditioner, chain_batch_shape)
        state = storage.load_state(sampler, settings.seed) if storage else None
        if state is None:
            state = initialize_run(sampler, settings.seed, settings.groups)

        workers = stack.enter_context(open_workers(workers, settings.groups, device.name))
        sample_store = storage.chain_store if storage else None
        runner = ChainRunner(sampler, state, workers, derived, sample_store, settings.thin)
        del state  # the runner replaces it as the chains advance, which frees the initial arrays
        runner.add_elapsed_time("setup", time.monotonic() - start_time)
        run = _SamplingRun(
            runner,
            settings,
            storage,
            core_count=_count_cores(posterior, workers, settings.groups),
            check_interrupt=stack.enter_context(handle_interrupts()) if storage else lambda: None,
            require_map_convergence=require_map_convergence,
            show_progress=progress,
        )
        default_ess = DEFAULT_ESS if steps is None else _MIN_ESS_PER_CHAIN * settings.chains
        failure_reason = run.run_chains(ess or default_ess, steps)
    if failure_reason:
        warnings.warn(f"the chains have not converged: {failure_reason}", ConvergenceWarning, stacklevel=2)
    return run.build_result()
