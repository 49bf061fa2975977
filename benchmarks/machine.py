"""What a figure was measured on, and where it is kept."""

import json
import os
import pathlib
import platform
import re
from typing import Any

RESULTS = pathlib.Path(__file__).parent / "results"


def hardware() -> str:
    info = pathlib.Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.+)", info.read_text()) if info.exists() else []
    return f"{os.cpu_count()} cores of {names[0] if names else platform.processor()}"


def keep(name: str, result: dict[str, Any]) -> None:
    """Prints a result, and writes it to results/NAME.json."""
    print(text := json.dumps(result | {"hardware": hardware()}, indent=1))
    (RESULTS / f"{name}.json").write_text(text + "\n")
