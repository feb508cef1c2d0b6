"""Exports for microcontrollers, compiled and run."""

import ctypes
import shutil
import subprocess

import numpy as np
import pytest

import ipijax as ipi
from benchmarks.plants import weak_pendulum

from .test_real_loop import follower, follower_gain

pytestmark = pytest.mark.skipif(shutil.which("cc") is None, reason="There is no C compiler.")

STRICT = "cc -std=c99 -O2 -Wall -Wextra -pedantic -Wdouble-promotion -Werror"


@pytest.fixture(scope="module")
def solution():
    return ipi.solve(follower(parameters={"wanted": (-0.5, 0.5)}))


def run(command, folder):
    return subprocess.run(command, shell=True, cwd=folder, capture_output=True, text=True)


@pytest.mark.slow
def test_two_controllers_link_together(solution, tmp_path):
    ipi.export_policy(solution, tmp_path / "a.c", dtype="float32", prefix="a_", header=True)
    ipi.export_policy(solution, tmp_path / "b.c", prefix="b_", header=True)
    (tmp_path / "main.c").write_text(
        '#include <stdio.h>\n#include "a.h"\n#include "b.h"\n'
        "int main(void) { float x[A_POLICY_STATES] = {1}, u; double y = 1, v;"
        'a_policy(x, 0.25f, &u); b_policy(&y, 9, &v); printf("%.9f %.9f", (double)u, v); }\n'
    )
    found = run(f"{STRICT} main.c a.c b.c -lm && ./a.out", tmp_path)
    expected = [-wanted - follower_gain(1) * (1 - wanted) for wanted in (0.25, 0.5)]
    assert [float(u) for u in found.stdout.split()] == pytest.approx(expected), found.stderr
    (tmp_path / "float.h").write_text("#define FLT_RADIX 2\n#define DBL_MANT_DIG 24\n")
    assert "too narrow" in run("cc -I. -c b.c", tmp_path).stderr


@pytest.mark.slow
def test_refusals_write_nothing(solution, tmp_path):
    for options, message in [
        ({"prefix": "a b"}, "identifier"),
        ({"prefix": "a\n"}, "identifier"),
        ({"dtype": "float16"}, "float32"),
        ({"max_bytes": 500}, "Raise max_bytes"),
    ]:
        with pytest.raises(ValueError, match=message):
            ipi.export_policy(solution, tmp_path / "p.c", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_swing_up_in_32_kilobytes(tmp_path):
    problem = weak_pendulum(sample_time=0.02)
    solution = ipi.solve(problem)
    ipi.export_policy(solution, tmp_path / "p.c", dtype="float32", max_bytes=32_000)
    assert (tmp_path / "p.c").stat().st_size <= 32_000
    assert not run(f"{STRICT} -shared -fPIC p.c -lm -o p.so", tmp_path).stderr
    library = ctypes.CDLL(str(tmp_path / "p.so"))

    def compiled(states):
        actions = np.empty((len(states), 1), np.float32)
        for x, u in zip(states.astype(np.float32), actions, strict=True):
            library.policy(x.ctypes, u.ctypes)
        return actions

    def cost(policy):
        angle, speed = np.random.default_rng(1).uniform([-3, -10], [3, 10], (100, 2)).T
        total, h = 0.0, 0.002
        for k in range(5000):
            if k % 10 == 0:
                u = np.asarray(policy(np.c_[angle, speed]), float)[:, 0]
            angle = angle + h / 2 * speed
            speed = speed + h * (19.62 * np.sin(angle) + 4 * u - 0.08 * speed)
            angle = angle + h / 2 * speed
            total += np.exp(-0.1 * k * h) * (2 - 2 * np.cos(angle) + 0.1 * speed**2 + 0.1 * u**2)
        assert np.abs(np.sin(angle / 2)).max() < 1e-4
        return total.mean()

    assert cost(compiled) < 1.02 * cost(solution.policy)
