"""Run by test_devices in processes of their own: prints a value and its gradient, twice."""

import json
import sys

import jax
import numpy as np

processes, rank, port = map(int, sys.argv[1:])
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 4 if processes == 1 else 1)
if processes > 1:
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, processes, rank, coordinator_bind_address=address)

import ipijax as ipi  # noqa: E402

from .truth import jit  # noqa: E402

mesh = jax.make_mesh((jax.device_count(),), ("any",))
method = ipi.IPI(basis=ipi.Polynomials(2), samples=101, ridge=1e-13, recipe=True)


def problem(pole):
    return ipi.lqr_problem(pole, 1.0, 1.0, 1.0, 0.5)


def by_windows(pole):
    return ipi.solve(problem(pole), method, iterations=6, mesh=mesh, throw=False).value([1.0])


def by_problems(poles):
    solutions = ipi.sweep(jax.vmap(problem)(poles), method, iterations=6, mesh=mesh)
    return jax.vmap(lambda solution: solution.value([1.0]))(solutions).sum()


value, slope = jit(jax.value_and_grad(by_windows))(-1.0)
total, slopes = jit(jax.value_and_grad(by_problems))(np.array([-1.0, -2.0, -3.0, -4.0, -5.0]))
print(json.dumps([float(value), float(slope), float(total), *np.asarray(slopes)]))
