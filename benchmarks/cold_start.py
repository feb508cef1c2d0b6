"""Whole programs from a cold start: the README's first example, and the main job."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from .measure import once, publish

ROOT = Path(__file__).parents[1]


def timed(name: str, *arguments: str) -> dict[str, Any]:
    environment = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    environment["PYTHONPATH"] = str(ROOT)
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *arguments]
        seconds = once(lambda: subprocess.run(command, cwd=folder, env=environment, check=True))[1]
    return {"program": name, "seconds": seconds}


if __name__ == "__main__":
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    example = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)[0]
    publish(
        "cold_start", [timed("README", "-c", example), timed("main job", "-m", "ipijax", "paper")]
    )
