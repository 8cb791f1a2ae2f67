"""Says how to install what is optional.

Pipit is on no registry, so the advice never asks pip for Pipit itself. It names the packages, and
the Python that is running, whose environment may not be the shell's.
"""

import shlex
import sys
from importlib.metadata import requires
from importlib.util import find_spec
from pathlib import Path


def missing_extra(feature: str, extra: str) -> str:
    """The message for a feature whose extra, a name from pyproject.toml, is not installed."""
    if argument := _build_argument(extra):
        return f"{feature} needs an extra: build the image with {argument}"
    listed = (line.partition(";") for line in requires("pipit-serve") or ())
    packages = [package.strip() for package, _, marker in listed if f'"{extra}"' in marker]
    return f"{feature} needs an extra: {install_command(*packages)}"


def has_torch() -> bool:
    """Serving on the C kernels needs none, so this does not import it."""
    return find_spec("torch") is not None


def missing_torch(feature: str) -> str:
    advice = install_command("torch")
    if argument := _build_argument("torch"):
        advice = f"build the image with {argument}, or for a GPU with --target cuda"
    return f"{feature} needs torch, which is not installed: {advice}"


def _build_argument(extra: str) -> str | None:
    """None outside our image. What is installed in a container does not outlast it."""
    if not (listing := Path(sys.prefix, "image-extras")).exists():  # the Dockerfile writes it
        return None
    return "--build-arg EXTRAS=" + ",".join(filter(None, (listing.read_text().strip(), extra)))


def install_command(*packages: str) -> str:
    if find_spec("pip"):
        return shlex.join([sys.executable, "-m", "pip", "install", *packages])
    # An environment without pip is usually one of uv's.
    return shlex.join(["uv", "pip", "install", "--python", sys.executable, *packages])
