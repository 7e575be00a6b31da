"""Listing devices and opening them by name."""

import sys
from dataclasses import dataclass

from longfold import _core, _options


@dataclass(frozen=True)
class Device:
    """A place where a cache can live. Pass it, or its `id`, as `device=`."""

    id: str
    backend: str
    name: str
    is_software: bool

    def self_test(self) -> None:
        """Runs each kind of kernel on a small case, and raises `DeviceError` if one strays from float64."""
        open_device(self).self_test()


def devices() -> list[Device]:
    """The CPU, each GPU that CUDA reaches, and then each that WebGPU reaches, best first."""
    return [describe(info) for info in _core.devices()]


def describe(info: _core.DeviceInfo) -> Device:
    return Device(info.id, info.backend, info.name, info.is_software)


def open_device(device: Device | str) -> _core.Device:
    opened = _core.Device(device_id(device))
    torch = sys.modules.get("torch")
    can_share = torch is not None and hasattr(torch.Tensor, "__dlpack_c_exchange_api__") and torch.cuda.is_initialized()
    if can_share and opened.info.backend == "cuda":
        _core.use_pytorch(torch)  # A cache may load a file before it meets a tensor.
    return opened


def open_if_named(device: Device | str) -> _core.Device | None:
    """For "auto" the work stays with its arrays: sending them to a GPU takes longer than reading them once."""
    return None if device == "auto" else open_device(device)


def device_id(device: Device | str) -> str:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(device, torch.device):
        return str(device)
    return device.id if isinstance(device, Device) else _options.text("device", device)
