"""Installs the top-level gin_configs/ inside the package. The rest is in pyproject.toml."""

from setuptools import find_namespace_packages, find_packages, setup

config_folders = find_namespace_packages(include=["gin_configs", "gin_configs.*"])

setup(
    packages=find_packages(include=["dopamine_lm", "dopamine_lm.*"])
    + [f"dopamine_lm.{folder}" for folder in config_folders],
    package_dir={"dopamine_lm.gin_configs": "gin_configs"},
    package_data={"": ["*.csv", "*.gin", "*.txt", "py.typed"]},
)
