"""Several devices and several processes give the values and gradients of the closed form."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest


@pytest.mark.parametrize("processes", [1, 2], ids=["four devices", "two processes"])
@pytest.mark.slow
def test_uneven_batches_over_a_mesh(processes):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "tests.on_devices", str(processes)]
    workers = [
        subprocess.Popen(
            [*command, str(rank), str(port)], stdout=subprocess.PIPE, cwd=Path(__file__).parents[1]
        )
        for rank in range(processes)
    ]
    try:
        outputs = [worker.communicate(timeout=400)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()

    shifted = -np.arange(1.0, 6.0) - 0.25
    values, slopes = -shifted - np.hypot(shifted, 1), -1 - shifted / np.hypot(shifted, 1)
    for output in outputs:
        found = json.loads(output.splitlines()[-1])
        np.testing.assert_allclose(found, [values[0], slopes[0], values.sum(), *slopes], rtol=1e-6)
