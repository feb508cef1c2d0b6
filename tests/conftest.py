import os

# Test workers already fill the cores, and threaded BLAS is very slow when it must share them.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax  # noqa: E402
import matplotlib  # noqa: E402
import pytest  # noqa: E402

jax.config.update("jax_enable_x64", True)
matplotlib.use("Agg")


@pytest.fixture(scope="module", autouse=True)
def _release_compiled_programs():
    """One process cannot map the code of every test at once."""
    yield
    jax.clear_caches()
