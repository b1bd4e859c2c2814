"""Installs the top-level gin_configs/ and baselines/ inside the package. The rest is in pyproject.toml."""

from setuptools import find_namespace_packages, find_packages, setup

DATA = ("gin_configs", "baselines")
data_folders = find_namespace_packages(include=[*DATA, *(f"{name}.*" for name in DATA)])

setup(
    packages=find_packages(include=["dopamine_lm", "dopamine_lm.*"])
    + [f"dopamine_lm.{folder}" for folder in data_folders],
    package_dir={f"dopamine_lm.{name}": name for name in DATA},
    package_data={"": ["*.csv", "*.gin", "*.json", "*.txt", "py.typed"]},
)
