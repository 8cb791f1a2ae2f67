"""Builds the C kernels. Everything else is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup

OPTIONS = {"bdist_wheel": {"py_limited_api": "cp311"}}  # one wheel serves every later Python


def kernels(root: Path, optional: bool) -> Extension:
    """deploy/light/setup.py builds them too, from another folder."""
    sources = root / "model/pipit_model/kernels/cpu/csrc"
    return Extension(
        "pipit_model.kernels.cpu._native",
        sources=sorted(map(str, sources.glob("*.c"))),
        depends=sorted(map(str, sources.glob("*.h"))),
        # Without contraction, every compiler and instruction set rounds in the same places.
        extra_compile_args=["-O3", "-g0", "-std=gnu11", "-ffp-contract=off", "-pthread"],
        libraries=["m", "pthread"],
        py_limited_api=True,
        optional=optional,
    )


if __name__ == "__main__":
    # With no compiler, Pipit runs on torch and says so.
    setup(ext_modules=[kernels(Path(), optional=True)], options=OPTIONS)
