"""Tests that need something from outside the repository."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared"


def require(condition, reason):
    """Skips the test unless `condition` holds. CI installs everything, so there it fails."""
    if condition:
        return
    if os.environ.get("CI"):
        pytest.fail(f"missing in CI: {reason}")
    pytest.skip(reason)


def shared(*parts):
    """A file of the folder of shared models and samples, which lies beside the checkout."""
    path = SHARED.joinpath(*parts)
    require(path.exists(), f"{'/'.join(parts)} is not in ../shared")
    return path
