"""The installed libraries whose versions shape a result."""

from collections.abc import Iterable
from functools import cache
from importlib import metadata

Versions = dict[str, str | None]  # by the name that is imported; None where it is not installed

READING = ("pyarrow", "openpyxl")
VALIDATING = ("great_expectations", "pandas")
MATCHING = ("numpy", "scipy", "scikit_learn")
TOKENIZING = ("transformers", "tokenizers", "jinja2")
MODELLING = ("torch", "numpy", *TOKENIZING)
ACTING = ("gymnasium", "minigrid", "mujoco", "pillow")
GRADING = ("math_verify", "latex2sympy2_extended", "sympy")

_distributions = cache(metadata.packages_distributions)  # it reads every package's list of files


def installed_versions(names: Iterable[str]) -> Versions:
    return {name: _version(name) for name in sorted(set(names))}


def module_version(module: str) -> str | None:
    """For an installed module, whose distribution may have another name, as `yaml` and PyYAML do."""
    return _version(module) or " ".join(map(str, installed_versions(_distributions().get(module, ())).values())) or None


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution).partition("+")[0]  # torch's +cpu and +cu128 are builds for hardware
    except (metadata.PackageNotFoundError, ValueError):
        return None
