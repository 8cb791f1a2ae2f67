"""Builds the C kernels. Everything else is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("model/pipit_model/kernels/cpu/csrc")

setup(
    ext_modules=[
        Extension(
            "pipit_model.kernels.cpu._native",
            sources=sorted(map(str, SOURCES.glob("*.c"))),
            depends=sorted(map(str, SOURCES.glob("*.h"))),
            # Without contraction, every compiler and instruction set rounds in the same places.
            extra_compile_args=["-O3", "-g0", "-std=gnu11", "-ffp-contract=off", "-pthread"],
            libraries=["m", "pthread"],
            py_limited_api=True,
            optional=True,  # with no compiler, Pipit runs on the reference kernels and says so
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
