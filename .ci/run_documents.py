"""Execute the notebooks, the examples, and each block of the manual that is a whole program."""

import re
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat

ROOT = Path(__file__).parents[1]

PAGES = [
    "README.md",
    *(f"docs/{p}.md" for p in ("problems", "constraints", "real-loop", "sensitivities")),
]

# On these pages each block goes on from the last.
CONTINUED = ["docs/logs.md"]

for page in PAGES + CONTINUED:
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    for program in ["".join(blocks)] if page in CONTINUED else blocks:
        print(f"Running {page}", flush=True)
        subprocess.run([sys.executable, "-c", program], check=True)

for example in sorted(ROOT.glob("examples/*.py")):
    print(f"Running {example.name}", flush=True)
    subprocess.run([sys.executable, example], check=True)

for notebook in sorted(ROOT.glob("notebooks/*.ipynb")):
    print(f"Running {notebook.name}", flush=True)
    nbclient.execute(nbformat.read(notebook, as_version=4))
