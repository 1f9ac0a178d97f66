"""Choose the device that PyTorch runs on, and move modules to it."""

import logging
import os
from functools import cache

import torch
from torch import nn

from steadygaze.runtime.devices import DEVICE_CHOICE

log = logging.getLogger(__name__)


def torch_device() -> torch.device:
    """This process's GPU if there is one and it may be used. `torchrun` gives each process its own GPU."""
    if DEVICE_CHOICE.get() != "cpu" and torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("cpu")


def accelerated[Module: nn.Module](module: Module) -> Module:
    """Move `module` to `torch_device()`, in the channels-last layout, in which convolutions run fastest."""
    return module.to(torch_device(), memory_format=torch.channels_last)  # type: ignore[call-overload, no-any-return]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_bf16(device_type: str) -> bool:
    if device_type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def fast_precision(device: torch.device) -> torch.autocast:
    """Compute in bf16 on a device that has instructions for it, and otherwise in fp32."""
    return torch.autocast(device.type, torch.bfloat16, enabled=_has_bf16(device.type))


@cache
def can_compile(device: torch.device) -> bool:
    """`torch.compile` needs a C compiler and Python's headers, and on a GPU also Triton. Slim containers lack them."""
    try:
        torch.compile(lambda values: values.sin() + 1)(torch.zeros(8, device=device))
    except Exception as error:
        log.warning("training without torch.compile, which is slower: %s", str(error).partition("\n")[0])
        return False
    return True
