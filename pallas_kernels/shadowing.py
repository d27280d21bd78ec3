"""Says so when a user's own module, such as `models.py`, hides one of this project's packages.

It lives here because the other packages have the common names that get hidden.
"""

import importlib.util
import sys
from pathlib import Path

_ROOT = Path(__file__).resolve().parent.parent


def raise_if_hidden(package: str) -> None:
    found = importlib.util.find_spec(package)
    if found and found.origin and Path(found.origin).resolve().parent != _ROOT / package:
        raise ImportError(f"{found.origin} hides the package `{package}` of pallas-kernels")


def exit_if_hidden() -> None:
    """Exits with that message. A command calls it before the imports that would fail."""
    try:
        for package in "configs", "models", "infer":
            raise_if_hidden(package)
    except ImportError as error:
        sys.exit(f"error: {error}; rename it, or run `python -P -m`, which ignores this folder")
