"""Asks torch about the GPU: whether it works, why it does not, and how much memory it has."""

import contextlib
import warnings

import torch

from pipit_model.kernels import nvidia_driver
from pipit_model.kernels.definitions import Device
from pipit_model.kernels.torch_arrays import torch_device

_TORCH = f"torch {torch.__version__}"


def examine() -> tuple[torch.device | None, str | None]:
    """The GPU, if torch can compute on one; and if it cannot though there is one, why."""
    with warnings.catch_warnings(action="ignore"):  # we say it better
        if not torch.cuda.is_available():
            return None, _why_unseen()
        try:
            (torch.ones(8, 8, device="cuda") @ torch.ones(8, 8, device="cuda")).sum().item()
        except RuntimeError as error:
            return None, _why_failing(error)
    return torch.device("cuda", torch.cuda.current_device()), None


def _why_unseen() -> str | None:
    if not nvidia_driver.has_gpu():
        return None
    newest, _ = nvidia_driver.version_and_count()
    if not newest:
        return "the driver's library, libcuda, is missing. Start a container with --gpus all"
    wanted = f"install a build of torch for CUDA {newest // 1000}.{newest % 1000 // 10} or earlier"
    if torch.version.cuda is None:
        return f"{_TORCH} was built without CUDA: {wanted}"
    if int(torch.version.cuda.partition(".")[0]) > newest // 1000:
        cause = f"{_TORCH} needs a driver for CUDA {torch.version.cuda}"
        return f"{cause}: update the driver, or {wanted}, such as cu126"
    return f"{_TORCH} cannot open it: see nvidia-smi, /dev/nvidia* and CUDA_VISIBLE_DEVICES"


def _why_failing(error: RuntimeError) -> str:
    cause = f"{_TORCH} fails on it ({str(error).partition(chr(10))[0]})"
    with contextlib.suppress(RuntimeError):
        major, minor = torch.cuda.get_device_capability()
        if not {f"sm_{major}{n}" for n in range(minor + 1)} & set(torch.cuda.get_arch_list()):
            build = "an older CUDA, such as cu126" if major < 8 else "a newer CUDA"
            return f"{_TORCH} has no kernels for sm_{major}{minor}: install its build for {build}"
    return cause


def why_absent() -> str:
    return f"{_TORCH} {'sees no GPU' if torch.version.cuda else 'was built without CUDA'}"


def free_bytes(device: Device) -> int:
    return torch.cuda.mem_get_info(torch_device(device))[0]


def release_memory() -> None:
    """torch keeps what was freed, which would look taken to whatever sizes a KV cache next."""
    torch.cuda.empty_cache()
