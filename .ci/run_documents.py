"""Execute the notebooks, the examples and every Python block of the manual, in this folder.

Arguments, such as ``gallery``, choose those whose names hold one of them.
"""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1]
NOTEBOOK = "import nbclient, nbformat, sys; nbclient.execute(nbformat.read(sys.argv[1], 4))"


def program(page: Path) -> str:
    return "".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))


def run(name: str, arguments: list[str | Path]) -> None:
    print(f"Running {name}", flush=True)
    subprocess.run([sys.executable, *arguments], check=True)


# A page that imports nothing at first goes on from the README's example.
pages = {page.name: code for page in sorted(ROOT.glob("docs/*.md")) if (code := program(page))}
sequels = [pages.pop(name) for name in list(pages) if not pages[name].startswith("import")]
pages["README.md"] = "".join([program(ROOT / "README.md"), *sequels])

jobs: list[tuple[str, list[str | Path]]] = [(name, ["-c", code]) for name, code in pages.items()]
jobs += [(path.name, [path]) for path in sorted(ROOT.glob("examples/*.py"))]
jobs += [(path.name, ["-c", NOTEBOOK, path]) for path in sorted(ROOT.glob("notebooks/*.ipynb"))]
jobs = [job for job in jobs if any(word in job[0] for word in sys.argv[1:] or [""])]

# XLA's idle threads spin, so each job keeps to its own half of the cores.
cores = sorted(os.sched_getaffinity(0))
halves = [cores[::2], cores[1::2] or cores]
with ThreadPoolExecutor(2, initializer=lambda: os.sched_setaffinity(0, halves.pop())) as pool:
    list(pool.map(run, *zip(*jobs, strict=True)))
