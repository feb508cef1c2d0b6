"""Bad input is refused with its cause."""

import dataclasses
import io
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ipijax as ipi
from ipijax.search import progress

from . import truth

GOOD = ipi.systems.pendulum()


def solve(method=None, **changes):
    return lambda: ipi.solve(dataclasses.replace(GOOD, **changes), method)


BENT = ipi.Decomposed(lambda x, args: -x, lambda x, u, args: x * u[0] ** 3)
REVERSE_ONLY = jax.custom_vjp(lambda x: -x)
REVERSE_ONLY.defvjp(lambda x: (-x, None), lambda _, cotangent: (-cotangent,))


def called_back(x, u, args):
    return jax.pure_callback(np.negative, x, x, vmap_method="expand_dims") + u[0]


CASES = {
    "only a reverse rule": solve(dynamics=lambda x, u, args: REVERSE_ONLY(x) + u[0]),
    "use a callback": solve(dynamics=called_back),
    "empty": lambda: ipi.Box([0, 1], [1, 1]),
    "one shape": lambda: ipi.Box([0, 1], [1, 2, 3]),
    "not negative": solve(discount_rate=-0.1),
    "must be finite": solve(states=ipi.Box([0, 0], [1, np.inf])),
    r"must return shape \(2,\)": solve(dynamics=lambda x, u, args: x[:1] + u[0]),
    r"must return shape \(\)": solve(reward=lambda x, u, args: x),
    "out of range": solve(dynamics=lambda x, u, args: jnp.array([x[2], u[0]])),
    "jax.numpy": solve(dynamics=lambda x, u, args: np.sin(x) * u[0]),
    "accept both 1 and 2": solve(dynamics=lambda x, u, args: x + u),
    "dynamics return NaN": solve(dynamics=lambda x, u, args: jnp.sqrt(x) * u[0]),
    "reward returns NaN": solve(reward=lambda x, u, args: jnp.log(x[0])),
    "pass data=": solve(dynamics=None),
    "positive definite": lambda: ipi.QuadraticPenalty([[1, 2], [2, 1]]),
    "diagonal": lambda: ipi.SaturatingPenalty(1.0, [[2, 1], [1, 2]]),
    "same sign": lambda: ipi.IQPI(kappa1=1, kappa2=-1),
    "window must be": lambda: ipi.IPI(window=0),
    r"\(54\)": solve(ipi.ICPI(actions=[[1.0], [1.0]])),
    "these are not": solve(ipi.ICPI(), dynamics=BENT),
    "Separable": lambda: ipi.solve(truth.non_affine().problem, ipi.ICPI()),
    "GB of memory": solve(ipi.IQPI(basis=ipi.Gaussians(3000))),
    "fewer samples": solve(ipi.IPI(basis=ipi.Polynomials(2), samples=10**11)),
    r"policy\(x\) must return": lambda: ipi.evaluate(GOOD, lambda x: x),
    "x0 has shape": lambda: ipi.rollout(GOOD, lambda x: x[:1], [1.0], 1.0),
    "B must have shape": lambda: ipi.lqr_problem(np.eye(2), np.ones((3, 1)), np.eye(2), 1),
    "no method": lambda: ipi.paper.method("sarsa"),
}


@pytest.mark.parametrize("cause", CASES)
def test_bad_input(cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        CASES[cause]()


def test_single_precision_is_refused_with_the_remedy():
    with jax.enable_x64(False), pytest.raises(ValueError, match="jax_enable_x64"):
        ipi.solve(GOOD)


def test_importing_changes_no_setting():
    script = "import jax; c = jax.config; old = dict(c.values); import ipijax;"
    script += "assert old.items() <= c.values.items()"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_a_path_that_escapes_is_an_error():
    with pytest.raises(ipi.SolveError, match="not finite"):
        ipi.rollout(truth.scalar(lambda x, u, args: x**2 + u), jnp.zeros_like, [1.0], 2.0)


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_in_a_terminal_only(terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "DELAY", 0)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    with progress.Progress("IPI", 3) as bar:
        bar.round()
    assert ("IPI" in stream.getvalue()) == terminal
