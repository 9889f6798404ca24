"""The settings of a training and of a comparison, which can be created and validated without PyTorch."""

from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self

from fieldlens.argument_checks import require_choice, require_number_or_none
from fieldlens.errors import InputError

NETWORKS = {"resunet": "ResUNet", "gan": "GAN"}
SIZES = ("small", "paper")
DEVICES = ("auto", "cpu", "cuda")
MAX_WIDTH = 256
MAX_MAP_COUNT = 1_000_000
PUBLISHED_MAP_COUNTS = {"training": 36_000, "validation": 2_000, "test": 2_000}

_DEFAULTS_BY_NETWORK_AND_SIZE: dict[tuple[str, str], dict[str, Any]] = {
    ("resunet", "paper"): {"width": 64, "batch": 32, "rate": 2e-3, "validation": 256},
    ("resunet", "small"): {"width": 8, "batch": 2, "rate": 4e-3, "validation": 64},
    ("gan", "paper"): {"width": 32, "batch": 32, "rate": 3e-4, "discriminator_rate": 1.0, "validation": 256},
    ("gan", "small"): {"width": 8, "batch": 1, "rate": 2e-3, "discriminator_rate": 0.1, "validation": 64},
}
_PUBLISHED_DEFAULTS: dict[str, dict[str, Any]] = {
    "resunet": {"rate": 0.25, "dropout": 0.3},
    "gan": {"rate": 3e-4},
}
_DEFAULT_MINUTES = 60.0
_MAX_SEED = 2**32 - 1


@dataclass(frozen=True)
class Training:
    """The network to train, and its schedule. A setting of None takes a default that depends on ``size``.

    With ``steps`` or ``minutes``, the learning rate decays to zero over that budget. With neither, the size
    ``"paper"`` follows the published schedule, and ``"small"`` trains for an hour.

    Attributes:
        network: The architecture: resunet or gan.
        size: The preset of the other settings: paper for the published widths, or small for a few CPU cores.
        steps: The budget in optimizer steps. If minutes is given too, the first limit ends the training.
        minutes: The budget in minutes, counted from the first step.
        maps: The number of training simulations to keep in memory and repeat. If unset, every step gets new
            simulations, except that the published schedule repeats 36,000.
        validation: The number of simulations on which the best weights are selected. If unset, it depends
            on the size.
        width: The number of channels in the first layer. If unset, it depends on the network and the size.
        batch: The number of simulations in a step. If unset, it depends on the network and the size.
        rate: The peak learning rate of Adam. If unset, it depends on the network and the size.
        discriminator_rate: The learning rate of the GAN's discriminators, as a multiple of the generator's.
            If unset, it depends on the size.
        dropout: The dropout probability of the ResUNet. If unset, only the published schedule uses dropout.
        fourier_weight: The factor on the GAN's Fourier loss; 0 disables that loss.
        whiten: Whether to filter E and B to equal power before the network. If unset, every schedule does so
            except the published one.
        symmetries: Whether to augment the simulations with random rotations and reflections.
        quadratic: Whether the network gets the quadratic estimate of kappa as a third input.
        seed: The seed of the initial weights, the training simulations and their order.

    Raises:
        InputError: If a setting is out of range, or does not apply to the network.
    """

    network: str = "resunet"
    size: str = "small"
    steps: int | None = None
    minutes: float | None = None
    maps: int | None = None
    validation: int | None = None
    width: int | None = None
    batch: int | None = None
    rate: float | None = None
    discriminator_rate: float | None = None
    dropout: float | None = None
    fourier_weight: float = 1.0
    whiten: bool | None = None
    symmetries: bool = False
    quadratic: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        require_choice("network", self.network, NETWORKS)
        require_choice("size", self.size, SIZES)
        require_number_or_none("steps", self.steps, 1, 10**9)
        require_number_or_none("minutes", self.minutes, 0.001, 10**6, Real)
        require_number_or_none("batch", self.batch, 1, 1024)
        batch_size = self.batch or _DEFAULTS_BY_NETWORK_AND_SIZE[self.network, self.size]["batch"]
        require_number_or_none("maps", self.maps, batch_size, MAX_MAP_COUNT)
        require_number_or_none("validation", self.validation, 1, MAX_MAP_COUNT)
        require_number_or_none("width", self.width, 1, MAX_WIDTH)
        require_number_or_none("rate", self.rate, 1e-9, 1, Real)
        require_number_or_none("discriminator_rate", self.discriminator_rate, 1e-6, 100, Real)
        require_number_or_none("dropout", self.dropout, 0, 0.9, Real)
        require_number_or_none("fourier_weight", self.fourier_weight, 0, 1000, Real)
        require_number_or_none("seed", self.seed, 0, _MAX_SEED)
        if self.network == "gan" and self.dropout:
            raise InputError(f"the GAN has no dropout; got dropout={self.dropout}")
        if self.network == "resunet" and (self.fourier_weight != 1 or self.discriminator_rate):
            raise InputError(
                "fourier_weight and discriminator_rate apply only to the GAN; "
                f"got {self.fourier_weight} and {self.discriminator_rate} for the ResUNet"
            )

    @property
    def is_published(self) -> bool:
        """Whether the schedule follows Li et al. 2022, which has no budget of steps or minutes."""
        return self.size == "paper" and self.steps is None and self.minutes is None

    def with_defaults(self) -> Self:
        """Return a copy in which each None is replaced by its default, if the setting has one."""
        defaults = _DEFAULTS_BY_NETWORK_AND_SIZE[self.network, self.size].copy()
        defaults["dropout"] = 0.0
        defaults["whiten"] = not self.is_published
        if self.is_published:
            defaults |= _PUBLISHED_DEFAULTS[self.network]
            defaults["maps"] = PUBLISHED_MAP_COUNTS["training"]
            defaults["validation"] = PUBLISHED_MAP_COUNTS["validation"]
        elif self.steps is None:
            defaults["minutes"] = _DEFAULT_MINUTES
        return replace(
            self, **{name: value for name, value in defaults.items() if getattr(self, name) is None}
        )


@dataclass(frozen=True)
class Evaluation:
    """The settings of ``compare``.

    Attributes:
        test_maps: The number of test simulations for the networks and the quadratic estimators.
        robustness_maps: The number of simulations at each of three fixed lensing amplitudes; 0 omits that
            test.
        optimal_maps: The number of test simulations that also get the MAP estimate and the posterior mean; 0
            omits both.
        draws: The number of MCMC draws in each posterior mean; 0 omits the posterior mean.
        average: Whether to average each network's estimate over the eight symmetries of the square.
        seed: The seed of the test simulations.

    Raises:
        InputError: If a setting is out of range, or ``draws`` is 1.
    """

    test_maps: int = 500
    robustness_maps: int = 200
    optimal_maps: int = 8
    draws: int = 200
    average: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        require_number_or_none("test_maps", self.test_maps, 1, 100_000)
        require_number_or_none("robustness_maps", self.robustness_maps, 0, 100_000)
        require_number_or_none("optimal_maps", self.optimal_maps, 0, 1000)
        require_number_or_none("draws", self.draws, 0, 100_000)
        require_number_or_none("seed", self.seed, 0, _MAX_SEED)
        if self.draws == 1:
            raise InputError("the Monte Carlo error of a posterior mean needs at least 2 draws; got draws=1")
