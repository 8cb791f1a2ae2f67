"""The light distribution: the whole one, with torch as an extra and the C kernels required.

It has the same name, so that installing either one replaces the other.
"""

import os
import runpy
import tomllib
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).resolve().parents[2]

whole = tomllib.loads((ROOT / "pyproject.toml").read_text())
project, layout = whole["project"], whole["tool"]["setuptools"]
build = runpy.run_path(str(ROOT / "setup.py"))

[torch] = (line for line in project["dependencies"] if line.startswith("torch"))
search = layout["packages"]["find"]
folders = {
    package: os.path.relpath(ROOT.joinpath(folder, *package.split(".")))
    for folder in search["where"]
    for package in find_packages(str(ROOT / folder), include=search["include"])
}
commands = [f"{name} = {function}" for name, function in project["scripts"].items()]

setup(
    name=project["name"],
    version=f"{project['version']}+light",
    description=project["description"],
    python_requires=project["requires-python"],
    install_requires=[line for line in project["dependencies"] if line != torch],
    extras_require=project["optional-dependencies"] | {"torch": [torch]},
    entry_points={"console_scripts": commands},
    packages=list(folders),
    package_dir=folders,
    package_data=layout["package-data"] | {"": layout["package-data"]["*"]},
    ext_modules=[build["kernels"](ROOT, optional=False)],
    options=build["OPTIONS"],
)
