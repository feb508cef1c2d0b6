import gc
import os

# Test workers already fill the cores, and threaded BLAS is very slow when it must share them.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# XLA's idle threads spin, and would take time from the other workers.
if "PYTEST_XDIST_WORKER" in os.environ and hasattr(os, "sched_setaffinity"):
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) == int(os.environ["PYTEST_XDIST_WORKER_COUNT"]):
        os.sched_setaffinity(0, [cores[int(os.environ["PYTEST_XDIST_WORKER"][2:]) % len(cores)]])

import jax  # noqa: E402
import matplotlib  # noqa: E402
import pytest  # noqa: E402

jax.config.update("jax_enable_x64", True)
# The suite spends its time tracing and lowering, which these two make cheaper.
jax.config.update("jax_include_full_tracebacks_in_locations", False)
gc.set_threshold(100_000)
matplotlib.use("Agg")


@pytest.fixture(scope="module", autouse=True)
def _release_compiled_programs():
    """One process cannot map the code of every test at once."""
    yield
    jax.clear_caches()
