"""Result codes that no other test meets."""

import dataclasses
import re
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import ipijax as ipi
from benchmarks import recordings

from . import truth
from .test_logs import PROBLEM, under_feedback

QUADRATIC = ipi.ICPI(ipi.Polynomials(2))


def test_every_code_is_asserted_by_some_test():
    text = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    assert set(ipi.Code.__members__) <= set(re.findall(r"[.\"]([A-Z_]+)\b", text))


def test_faults_that_a_sweep_hides_are_codes():
    def dynamics(x, u, p):
        return jnp.sqrt(p[0]) * u + p[2] * u**3

    reward = ipi.Separable(lambda x, p: -jnp.sqrt(p[1]) * x @ x, ipi.QuadraticPenalty(1.0))
    numbers = np.array([[1, 1, 0], [-1, 1, 0], [1, -1, 0], [1, 1, 1.0]])
    problems = [ipi.Problem(dynamics, reward, ipi.Box(-1, 1), None, 1.0, p) for p in numbers]
    method = ipi.ICPI(ipi.Polynomials(2), recipe=True)
    assert ipi.sweep(problems, method).result.code.tolist() == [
        ipi.Code.SUCCESS,
        ipi.Code.DYNAMICS_NOT_FINITE,
        ipi.Code.REWARD_NOT_FINITE,
        ipi.Code.NOT_AFFINE,
    ]


def test_paths_that_meet_nan_are_undefined():
    problem = truth.scalar(lambda x, u, args: u + jnp.sqrt(2 - x), rate=1.0)
    found = ipi.evaluate(problem, jnp.ones_like, ipi.IPI(ipi.Polynomials(2)), throw=False)
    assert found.result == ipi.Code.UNDEFINED


@pytest.mark.slow
def test_a_fast_oscillation_that_never_fades_is_undecided():
    problem = ipi.Problem(
        lambda x, u, args: jnp.array([x[1], u[0] - x[0]]),
        lambda x, u, args: -x @ x,
        ipi.Box([-1, -1], [1, 1]),
        discount_rate=1e-6,
    )
    found = ipi.evaluate(problem, lambda x: 0.0, ipi.IPI(ipi.Polynomials(2)), throw=False)
    assert found.result == ipi.Code.UNDECIDED


def test_a_fit_that_overflows_is_numerical():
    method = ipi.IPI(ipi.Features(lambda x: jnp.exp(1e3 * x)))
    problem = truth.scalar(lambda x, u, args: u - x, rate=1.0)
    assert ipi.solve(problem, method, throw=False).result == ipi.Code.NUMERICAL


def frozen_state():
    (log,) = recordings.chain(0)
    return PROBLEM, ipi.Episode(log.t, log.x * [1, 1, 0], log.u)


def logs_elsewhere():
    box = ipi.Box(np.full(3, -300), np.full(3, 300))
    return dataclasses.replace(PROBLEM, states=box), recordings.chain(0)


def unstabilisable():
    plant = np.array([[0.2, 0, 0], [0, 0, 1], [0, -1, -1]]), recordings.CHAIN[1]
    return PROBLEM, recordings.bursts(plant, 0, 30)


def faint_dither():
    return PROBLEM, under_feedback(2, 0.1, 0.15)


def too_bent_for_a_quadratic():
    generator, linear = np.random.default_rng(0), recordings.exactly(recordings.CHAIN)
    inputs, starts = (
        recordings.levels(generator, (200, 101, 1), 20),
        generator.uniform(-1, 1, (200, 3)),
    )

    def step(x, u):
        return linear(x, u) + 0.003 * np.sin(6 * x[:, ::-1])

    return PROBLEM, recordings.record(step, starts, inputs, generator)


@pytest.mark.parametrize(
    ("case", "code"),
    [
        (frozen_state, ipi.Code.TOO_LITTLE_DATA),
        (logs_elsewhere, ipi.Code.UNCOVERED),
        (unstabilisable, ipi.Code.UNSETTLED),
        (faint_dither, ipi.Code.UNCERTAIN),
        (too_bent_for_a_quadratic, ipi.Code.UNEXPLAINED),
    ],
)
def test_logs_are_refused_for_their_cause(case, code):
    problem, logs = case()
    assert ipi.solve(problem, QUADRATIC, data=logs, throw=False).result == code


def test_methods_are_compared_on_logs():
    table = ipi.compare(PROBLEM, [QUADRATIC], data=recordings.chain(0))
    assert table.result.tolist() == ["SUCCESS"] and table.error.max() < 1e-3
