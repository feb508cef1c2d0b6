"""The command line: ``python -m ipijax paper``."""

import argparse
import sys
from pathlib import Path

import jax

from ipijax import paper
from ipijax.api import study


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m ipijax")
    job = parser.add_subparsers(dest="job", required=True).add_parser(
        "paper", help="reproduce the paper's pendulum study"
    )
    job.add_argument("--out", type=Path, default=Path("figures"), help="folder for the figures")
    job.add_argument("--methods", nargs="+", choices=paper.NAMES, default=paper.NAMES)
    options = parser.parse_args(arguments)
    jax.config.update("jax_enable_x64", True)
    try:
        return 0 if study.run(options.out, tuple(options.methods)) else 1
    except OSError as error:
        parser.error(f"cannot write the figures ({error}); choose another folder with --out")


if __name__ == "__main__":
    sys.exit(main())
