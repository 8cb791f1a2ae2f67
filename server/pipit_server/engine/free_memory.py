"""How much memory a device has left."""

from pipit_model.kernels.definitions import Device
from pipit_server.engine import host


def free_bytes(device: Device) -> int:
    if device.type == "cpu":
        return host.free_memory()
    from pipit_model.kernels import gpu

    return gpu.free_bytes(device)
