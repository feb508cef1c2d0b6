"""Run the benchmarks, each in a process of its own. Their tables and plots go to ``results/``."""

import argparse
import subprocess
import sys

QUICK = ("features", "wall_clock")
OTHERS = (
    *("five_methods", "cold_start", "scaling", "exactness", "reliability", "derivatives"),
    *("many_states", "conditions", "real_loop", "logs", "rigs", "peers"),
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--quick", action="store_true", help=f"only {' and '.join(QUICK)}")
    for name in QUICK + OTHERS * (not parser.parse_args().quick):
        subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
