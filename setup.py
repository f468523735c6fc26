"""For build scripts that call setup.py directly; the metadata is in pyproject.toml."""

from setuptools import setup

setup()
