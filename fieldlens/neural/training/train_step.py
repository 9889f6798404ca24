"""The optimizer step of each network, and the validation cost by which its weights are selected."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fieldlens.neural.devices import copy_to_host, use_mixed_precision
from fieldlens.neural.evaluation.metrics import Scores
from fieldlens.neural.model import NeuralModel, get_weights, set_weights
from fieldlens.neural.networks.gan import MultiscaleDiscriminator
from fieldlens.neural.training import losses


def _restore_adam_tensor(parameter: Tensor, array: np.ndarray) -> Tensor:
    """Place a step count on the host, and a moment on the device and in the layout of its ``parameter``."""
    tensor = torch.from_numpy(array)
    return torch.empty_like(parameter).copy_(tensor) if array.ndim else tensor


class Trainer:
    """Minimizes the mean squared error of a model with Adam, as for the ResUNet."""

    adam_betas = (0.9, 0.999)

    def __init__(self, model: NeuralModel, *discriminators: nn.Module) -> None:
        self.model = model
        self._networks = nn.ModuleList([model.network, *discriminators])
        parameter_groups = [{"params": network.parameters()} for network in self._networks]
        self._optimizer = torch.optim.Adam(parameter_groups, betas=self.adam_betas)

    def compute_gradients(self, estimate: Tensor, target: Tensor) -> None:
        """Accumulate the gradient of the loss in the parameters of every network."""
        nn.functional.mse_loss(estimate, target).backward()

    @staticmethod
    def compute_validation_cost(scores: Scores) -> float:
        """Return the cost whose minimum over the validations selects the final weights."""
        return scores.squared_error

    def run_step(self, examples: Tensor, learning_rate: float) -> None:
        """Update the weights from a batch of examples, whose last plane is the target."""
        self._networks.train()
        self._optimizer.zero_grad()
        estimate = self.model.apply_network(examples[:, :-1])
        target = examples[:, -1:] / self.model.scales[-1]
        self.compute_gradients(estimate, target)
        model_group, *discriminator_groups = self._optimizer.param_groups
        model_group["lr"] = learning_rate
        for group in discriminator_groups:
            group["lr"] = learning_rate * (self.model.training.discriminator_rate or 1)
        self._optimizer.step()

    def get_state(self) -> dict[str, Any]:
        """Return the weights and the state of Adam, as arrays for a checkpoint."""
        moments = [
            {name: copy_to_host(tensor) for name, tensor in self._optimizer.state[parameter].items()}
            for parameter in self._networks.parameters()
        ]
        return {"weights": get_weights(self._networks), "moments": moments}

    def restore_state(self, state: Mapping[str, Any]) -> None:
        """Restore the result of ``get_state``."""
        set_weights(self._networks, state["weights"])
        for parameter, moments in zip(self._networks.parameters(), state["moments"], strict=True):
            self._optimizer.state[parameter] = {
                name: _restore_adam_tensor(parameter, array) for name, array in moments.items()
            }


class AdversarialTrainer(Trainer):
    """Trains a generator against discriminators at two scales."""

    adam_betas = (0.5, 0.999)

    def __init__(self, model: NeuralModel) -> None:
        discriminator = MultiscaleDiscriminator(2 * (model.training.width or 0))
        self.discriminator = discriminator.to(model.device, memory_format=model.memory_format)
        super().__init__(model, self.discriminator)

    def compute_losses(self, estimate: Tensor, target: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """Return the weighted terms of the generator's loss by name, and the discriminator's loss."""
        with use_mixed_precision(self.model.device):
            generated = self.discriminator(estimate)
            real = self.discriminator(target)
        generator_losses = {
            "adversarial": losses.compute_adversarial_loss(generated, 1),
            "matching": losses.FEATURE_MATCHING_WEIGHT
            * losses.compute_feature_matching_loss(generated, real),
        }
        if fourier_weight := self.model.training.fourier_weight:
            kappa_scale = self.model.scales[-1]
            amplitude_loss, phase_loss = losses.compute_fourier_losses(
                kappa_scale * estimate, kappa_scale * target
            )
            generator_losses["amplitude"] = fourier_weight * losses.AMPLITUDE_WEIGHT * amplitude_loss
            generator_losses["phase"] = fourier_weight * losses.PHASE_WEIGHT * phase_loss
        generated_loss = losses.compute_adversarial_loss(generated, 0)
        real_loss = losses.compute_adversarial_loss(real, 1)
        return generator_losses, (generated_loss + real_loss) / 2

    def compute_gradients(self, estimate: Tensor, target: Tensor) -> None:
        # Both gradients are taken before either update, so one forward pass serves both.
        generator_losses, discriminator_loss = self.compute_losses(estimate, target)
        discriminator_loss.backward(inputs=list(self.discriminator.parameters()), retain_graph=True)
        generator_loss = torch.stack(list(generator_losses.values())).sum()
        generator_loss.backward(inputs=list(self.model.network.parameters()))

    @staticmethod
    def compute_validation_cost(scores: Scores) -> float:
        """Return a cost that is low for an accurate spectrum together with a high signal-to-noise ratio."""
        return (1 + scores.spectrum_error) / (1 + scores.total_signal_to_noise)


def create_trainer(model: NeuralModel) -> Trainer:
    return AdversarialTrainer(model) if model.training.network == "gan" else Trainer(model)
