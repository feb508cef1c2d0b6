"""Meshes give the values and gradients of the closed form, and programs lower for a GPU."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import ipijax as ipi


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


def _solved(method, **options):
    def entry(problem):
        solution = ipi.solve(problem, method, throw=False, **options)
        return solution.success, solution.policy([1.0, 0.0]), solution.gain([1.0, 0.0])

    return entry


def _evaluated(problem):
    method = ipi.IEPI(basis=ipi.Polynomials(4))
    return ipi.evaluate(problem, lambda x: x[:1], method, throw=False).value([1.0, 0.0])


def _swept(problem):
    return ipi.sweep([problem, problem], ipi.IPI(basis=ipi.Grid(9))).success


ENTRIES = {
    "solve by a network": _solved(ipi.IPI(basis=ipi.Network())),
    "solve by the paper": _solved(ipi.paper.method("iqpi"), iterations=2),
    "evaluate and its gradient": jax.grad(_evaluated),
    "sweep": _swept,
    "rollout": lambda problem: ipi.rollout(problem, lambda x: x[:1], [1.0, 0.0], 1.0).x,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ENTRIES)
def test_an_entry_point_lowers_for_cuda_with_no_call_to_the_host(name, monkeypatch):
    if name == "rollout":  # diffrax checks its times by callbacks, which need the real device.
        monkeypatch.setattr("equinox._errors.EQX_ON_ERROR", "nan")
    traced = jax.jit(ENTRIES[name]).trace(ipi.systems.pendulum())
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "stablehlo.while" in text and "lapack" not in text and "callback" not in text
