"""Dependencies, for the build backend. A wheel requires the very torch that it was built with."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any


def dynamic_metadata(settings: Mapping[str, Any], project: Mapping[str, Any]) -> dict[str, list[str]]:
    # What follows a plus names the CPU or CUDA build, and those share an ABI.
    return {"dependencies": [f"torch=={version('torch').partition('+')[0]}", *settings["others"]]}


def dynamic_wheel(settings: Mapping[str, Any]) -> dict[str, bool]:
    return {"dependencies": True}
