"""Execute the notebooks, the examples, and each block of the manual that is a whole program."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1]

PAGES = [
    "README.md",
    *(f"docs/{p}.md" for p in ("problems", "constraints", "real-loop", "sensitivities")),
]

# On these pages each block goes on from the last.
CONTINUED = ["docs/logs.md"]

NOTEBOOK = "import nbclient, nbformat, sys; nbclient.execute(nbformat.read(sys.argv[1], 4))"


def run(name: str, arguments: list[str | Path]) -> None:
    print(f"Running {name}", flush=True)
    subprocess.run([sys.executable, *arguments], check=True)


jobs: list[tuple[str, list[str | Path]]] = []
for page in PAGES + CONTINUED:
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    jobs += [(page, ["-c", code]) for code in (["".join(blocks)] if page in CONTINUED else blocks)]
jobs += [(path.name, [path]) for path in sorted(ROOT.glob("examples/*.py"))]
jobs += [(path.name, ["-c", NOTEBOOK, path]) for path in sorted(ROOT.glob("notebooks/*.ipynb"))]

with ThreadPoolExecutor(2) as pool:
    list(pool.map(run, *zip(*jobs, strict=True)))
