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
    # The Dockerfile lists its extras there. What is installed in a container does not outlast it.
    if (listing := Path(sys.prefix, "image-extras")).exists():
        extras = ",".join(filter(None, (listing.read_text().strip(), extra)))
        return f"{feature} needs an extra: build the image with --build-arg EXTRAS={extras}"
    listed = (line.partition(";") for line in requires("pipit-serve") or ())
    packages = [package.strip() for package, _, marker in listed if f'"{extra}"' in marker]
    return f"{feature} needs an extra: {install_command(*packages)}"


def has_torch() -> bool:
    """Serving on the C kernels needs none, so this does not import it."""
    return find_spec("torch") is not None


def missing_torch(feature: str) -> str:
    return f"{feature} needs torch, which is not installed: {install_command('torch')}"


def install_command(*packages: str) -> str:
    if find_spec("pip"):
        return shlex.join([sys.executable, "-m", "pip", "install", *packages])
    # An environment without pip is usually one of uv's.
    return shlex.join(["uv", "pip", "install", "--python", sys.executable, *packages])
