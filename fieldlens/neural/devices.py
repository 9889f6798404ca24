"""The PyTorch device of a network, its precision and memory format, and transfers of arrays."""

from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import Tensor

from fieldlens.argument_checks import require_choice
from fieldlens.errors import InputError
from fieldlens.neural.settings import DEVICES


def find_device(name: str) -> torch.device:
    """Return the device for ``"cpu"``, ``"cuda"`` or ``"auto"``, which prefers a GPU."""
    require_choice("device", name, DEVICES)
    if name != "cpu" and torch.cuda.is_available():
        return torch.device("cuda")
    if name == "cuda":
        raise InputError("device is cuda, but PyTorch finds no CUDA GPU; choose the device cpu")
    return torch.device("cpu")


def choose_memory_format(network: str, device: torch.device) -> torch.memory_format:
    """Return the faster memory format of a network's tensors."""
    if network == "gan" and device.type == "cpu":
        # Channels-last slows instance normalization there by more than it speeds up the convolutions.
        return torch.contiguous_format
    return torch.channels_last


def use_mixed_precision(device: torch.device) -> AbstractContextManager[object]:
    """Compute in bfloat16 on GPUs that support it. It has the range of float32, so losses need no scaling."""
    is_supported = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.autocast(device.type, torch.bfloat16, enabled=is_supported)


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Convert an array to a tensor on ``device``. On the CPU the two share their memory."""
    tensor = torch.from_numpy(array)
    # From pinned memory, the copy does not wait for the work that is queued on the GPU.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def copy_to_host(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy().copy()
