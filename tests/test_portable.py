"""Saving, loading and exporting, on stand-in solutions that cover the portable operations."""

import ctypes
import hashlib
import json
import runpy
import shutil
import struct
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import linalg, special

from ipijax.files import container, to_c
from ipijax.files.export import export_policy
from ipijax.files.lowering import lower
from ipijax.files.rules import RULES
from ipijax.files.store import load, save
from ipijax.files.to_numpy import to_numpy

RNG = np.random.default_rng(1)
STATES = np.concatenate([RNG.uniform(-1, 1, (12, 3)), RNG.uniform(-5, 5, (12, 3))])
GRID = RNG.normal(size=(20, 20, 20))
CENTRES = RNG.uniform(-1, 1, (30, 3))
POWERS = RNG.integers(0, 4, (40, 3))
LAYERS = [RNG.normal(size=shape) / 3 for shape in [(16, 4), (16, 16), (16,)]]


@dataclass
class Function:
    single: object
    states: int = 3

    def __call__(self, x):
        return self.single(x)


class StandIn:
    def __init__(self, policy, value=jnp.sum, success=True, report="A report."):
        self.policy, self.value = Function(policy), Function(value)
        self.error, self.success, self.report = 1e-3, success, report
        domain = SimpleNamespace(low=-np.ones(3), high=np.ones(3))
        self.method = SimpleNamespace(plan=SimpleNamespace(domain=domain))

    def __str__(self):
        return self.report


def joined(*parts):
    return jnp.concatenate([jnp.ravel(part).astype(float) for part in parts])


def elementwise(x):
    t, k = jnp.tanh(x) / 2, jnp.floor(3 * x).astype(int)
    plain = (
        jnp.log,
        jnp.log10,
        jnp.sin,
        jnp.cos,
        jnp.arctan,
        jnp.sinh,
        jnp.cosh,
        jnp.arcsinh,
        jnp.exp,
        jnp.expm1,
    )
    more = (jnp.exp2, jnp.cbrt, jnp.sign, jnp.ceil, jnp.round, lax.round, jnp.sinc, jnp.log2)
    smooth = (special.erf, special.erfc, jax.nn.sigmoid, jax.nn.softplus, jax.nn.relu)
    return joined(
        *(f(x) for f in plain + more + smooth),
        *(f(t) for f in (jnp.tan, jnp.arcsin, jnp.arccos, jnp.arctanh, jnp.log1p)),
        *(x**3, (2 + t) ** -2, x**0, jnp.abs(x) ** t, lax.rsqrt(1 + t), jnp.arccosh(2 + t)),
        *(x % 0.7, jnp.arctan2(x, t[::-1]), jnp.hypot(x, t), jnp.copysign(2.0, x)),
        *(jnp.clip(x, -0.5, 0.2), special.xlogy(x * x, 1 + t), jnp.isfinite(jnp.sqrt(x))),
        *(k // 2, k % 3, (x > 0) & ~(t > 0.3) | (x < -2), x.astype(jnp.float32)),
        jnp.interp(x, jnp.linspace(-2, 2, 9), GRID[0, 0, :9]),
        jax.grad(lambda x: jnp.sum(jnp.tanh(x) * jnp.arcsin(jnp.sin(x) / 2)))(x),
    )


def arrays(x):
    m, i = jnp.outer(x, x[::-1] + 1), jnp.argmax(x)
    far = jnp.round(x).astype(int)
    return joined(
        *(jnp.cross(x, m[0]), jnp.linalg.norm(x), jnp.roll(m, 1, 1), jnp.tile(x, (2, 2)), m.T[::2]),
        *(jnp.stack(jnp.split(x, 3), 1), *jnp.unstack(m, axis=1), jnp.pad(m, ((1, 0), (0, 2)))),
        *(lax.pad(m, x[0], [(-1, 2, 1), (0, -1, 0)]), jnp.diag(x), jnp.trace(m), x[:0].sum()),
        *(jnp.cumsum(m, 1), lax.cumprod(x, reverse=True), lax.cummax(x), m.min(0), m.prod(1)),
        *(jnp.sort(m, 0), jnp.argsort(x), m.argmin(1), jnp.any(x > 0), jnp.all(m > 0, 0)),
        *(x.at[1].set(2.0), m.at[i].set(x), x.at[far].add(x), x.at[np.array([0, 0, 2])].mul(x)),
        *(x.at[far].get(mode="fill", fill_value=7.0), m[far], m.at[:, i].max(x)),
        *(lax.dynamic_update_slice(m, m[:2, :2], (i, far[0])), jnp.einsum("ij,kj,k->ki", m, m, x)),
        jnp.full(5, x[0])[np.array([4, 0, 3, 1, 1, 2, 0])],
        jnp.take_along_axis(m, m.argmax(1)[:, None], 1),
        jax.random.normal(jax.random.key(0), (3,)) * x,
    )


def mechanics(x):
    m = jnp.cos(jnp.outer(x, x)) / 4 + jnp.eye(3)
    pivoted = m[::-1] + jnp.diag(jnp.sin(x)) / 8
    return joined(
        *(jnp.linalg.solve(pivoted, x), jnp.linalg.inv(m), jnp.linalg.slogdet(pivoted)[1]),
        jax.grad(lambda x: jnp.linalg.solve(pivoted * jnp.cosh(x[0]), x)[0])(x),
        jnp.linalg.solve(jnp.stack([m, pivoted]), jnp.stack([m, m])),
        linalg.cho_solve(linalg.cho_factor(m), x),
        lax.linalg.triangular_solve(m, pivoted, left_side=False, lower=False),
    )


def control(x):
    def outer(carry, row):
        a, b = carry
        inner = lax.fori_loop(0, 3, lambda i, c: jnp.sin(c + i * row) * x, a)
        return (b[::-1], inner + a / 2), inner @ b

    (a, b), stacked = lax.scan(outer, (x, jnp.ones(3)), jnp.outer(jnp.arange(4.0), x), reverse=True)
    return joined(
        *(a, b, stacked, jax.checkpoint(jnp.sin)(lax.optimization_barrier(lax.stop_gradient(x)))),
        lax.cond(x[0] > 0, jnp.sqrt, jnp.cos, x[0]),
        lax.switch(jnp.round(x[1]).astype(int), [jnp.sin, jnp.cos, jnp.abs], x),
        lax.cond(jnp.array(True), jnp.sin, special.digamma, x),
        lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, jnp.cos(c[1])), (0, x))[1],
        jax.grad(lambda x: lax.fori_loop(0, 3, lambda i, c: jnp.sin(c) * x, x).sum())(x),
    )


def critic(x):
    position = (x + 1) * 8
    cell = jnp.clip(jnp.floor(position).astype(int), 0, 16)
    weights = jnp.cos((position - cell)[:, None] + jnp.arange(4.0))
    spline = jnp.einsum("ijk,i,j,k", lax.dynamic_slice(GRID, cell, (4, 4, 4)), *weights)
    powers = jnp.stack([x**p for p in range(4)], 1)
    polynomial = powers[np.arange(3), POWERS].prod(1) @ GRID.ravel()[:40]
    return spline + polynomial / 1e4 + jnp.exp(-((x - CENTRES) ** 2).sum(1)) @ CENTRES[:, 0]


def bases(x):
    return joined(jax.grad(critic)(x), jax.vmap(critic)(jnp.stack([x, -x])))


def maximiser(x):
    def q(u):
        hidden = jax.nn.silu(LAYERS[0] @ jnp.append(x, u))
        return LAYERS[2] @ jax.nn.silu(LAYERS[1] @ hidden) - 2 * u**2

    def newton(_, u):
        return jnp.clip(u - jax.grad(q)(u) / jax.grad(jax.grad(q))(u), -2, 2)

    candidates = jnp.linspace(-2, 2, 64)
    return lax.fori_loop(0, 4, newton, candidates[jnp.argmax(jax.vmap(q)(candidates))])[None]


def constant(x):
    return jnp.array([1.0, -jnp.inf])


def compiled(source, actions, optimisation="-O0"):
    if shutil.which("cc") is None:
        pytest.skip("There is no C compiler.")
    flags = f"-std=c99 -Wall -Wextra -pedantic -Werror {optimisation} -shared -fPIC".split()
    subprocess.run(["cc", *flags, source, "-o", source.with_suffix(".so"), "-lm"], check=True)
    function = ctypes.CDLL(str(source.with_suffix(".so"))).policy

    def policy(x):
        u = np.empty(actions)
        function(ctypes.c_void_p(x.ctypes.data), ctypes.c_void_p(u.ctypes.data))
        return u

    return policy


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize(
    "policy", [elementwise, arrays, mechanics, control, bases, maximiser, constant]
)
def test_all_three_forms_agree_with_the_original(policy, tmp_path):
    original = jax.jit(policy)
    expected = np.array([original(x) for x in STATES])
    save(tmp_path / "saved", StandIn(original))
    loaded = load(tmp_path / "saved")
    close(loaded.policy(STATES), expected)

    program = lower(loaded.policy, 3)
    (tmp_path / "p.py").write_text(to_numpy(program))
    close(runpy.run_path(tmp_path / "p.py")["policy"](STATES), expected)
    (tmp_path / "p.c").write_text(to_c.to_c(program))
    in_c = compiled(tmp_path / "p.c", expected.shape[1])
    close([in_c(x) for x in STATES], expected)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "solution.npz"
    save(path, StandIn(lambda x: jnp.tanh(CENTRES[:2] @ x), critic, report='*/ """ \n marker'))
    return path


def test_loaded_solution_is_a_solution(saved, tmp_path):
    loaded = load(saved)
    assert (loaded.error, loaded.success, str(loaded)) == (1e-3, True, '*/ """ \n marker')
    assert loaded.policy([0, 1, 2]).shape == (2,)
    assert loaded.value(STATES.reshape(4, 6, 3)).shape == (4, 6)
    close(jax.jit(jax.grad(loaded.value))(STATES[0]), jax.jit(jax.grad(critic))(STATES[0]))
    save(tmp_path / "again", loaded)
    again = load(tmp_path / "again")
    assert again.report == loaded.report
    close(again.value(STATES), loaded.value(STATES))


def test_exports(saved, tmp_path):
    loaded, expected = load(saved), np.tanh(STATES @ CENTRES[:2].T)
    for name in ("p.py", "p.c"):
        export_policy(loaded, tmp_path / name)
        assert "marker" not in (tmp_path / name).read_text()
    policy = runpy.run_path(tmp_path / "p.py")["policy"]
    close(policy(STATES[0].tolist()), expected[0])
    close(policy(STATES.reshape(4, 6, 3)), expected.reshape(4, 6, 2))
    assert policy(np.empty((0, 3))).shape == (0, 2)
    with pytest.raises(ValueError, match="shape"):
        policy([1.0, 2.0])
    close(compiled(tmp_path / "p.c", 2, "-O2")(STATES[0]), expected[0])


def test_loads_in_a_fresh_process(saved):
    code = (
        "import sys, jax; jax.config.update('jax_enable_x64', True);"
        "from ipijax.files.store import load; print(float(load(sys.argv[1]).policy([1, 0, 0])[0]))"
    )
    root = Path(__file__).parents[1]
    output = subprocess.check_output([sys.executable, "-c", code, saved], cwd=root)
    close(float(output), np.tanh(CENTRES[0, 0]))


def test_uniform_weights_survive_jit_on_many_states(tmp_path):
    def value(x):
        return jnp.sum(
            jnp.sin(x[0] * jnp.arange(169.0)) @ jnp.ones((169, 14)) * (x[1] + GRID[0, 0, :14])
        )

    save(tmp_path / "saved", StandIn(jnp.sin, value))
    loaded, x = load(tmp_path / "saved"), RNG.uniform(-1, 1, (4913, 3))
    expected = np.sin(x[:, :1] * np.arange(169)).sum(1) * (x[:, 1:2] + GRID[0, 0, :14]).sum(1)
    np.testing.assert_allclose(jax.jit(lambda x: loaded.value(x))(x), expected, atol=1e-9)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda x: jax.pure_callback(np.sin, jax.ShapeDtypeStruct((3,), float), x), "callback"),
        (special.digamma, "`digamma`.*jax.numpy"),
        (lambda x: lax.while_loop(lambda c: c[0] < 3, lambda c: c + 1, x), "`while`.*lax.scan"),
        (lambda x: jnp.abs(x * 1j + 1), "complex"),
        (lambda x: (x.astype(int) & 5) * 1.0, "Bitwise"),
        (lambda x: ((x * 1e9).astype(jnp.int32) * 1000).astype(float), "faithfully"),
        (jnp.sum, "shape"),
    ],
)
def test_refusals_leave_the_file_alone(policy, message, tmp_path):
    path = tmp_path / "p.py"
    path.write_text("before")
    with pytest.raises(ValueError, match=message):
        save(path, StandIn(policy))
    with pytest.raises(ValueError, match=message):
        export_policy(StandIn(policy), path)
    assert path.read_text() == "before"
    assert list(tmp_path.iterdir()) == [path]


def test_unused_operations_do_not_matter(tmp_path):
    save(tmp_path / "saved", StandIn(lambda x: (special.digamma(x), x)[1]))


def test_a_wrong_rule_is_caught(tmp_path, monkeypatch):
    monkeypatch.setitem(RULES, "sin", lambda eqn, x: RULES["cos"](eqn, x - np.pi / 2) + 1e-8)
    with pytest.raises(ValueError, match="faithfully"):
        save(tmp_path / "saved", StandIn(jnp.sin))


def test_failed_solutions_need_force(tmp_path):
    failed = StandIn(jnp.sin, success=False)
    failed.error = float("nan")
    with pytest.raises(ValueError, match="force=True"):
        save(tmp_path / "saved", failed)
    save(tmp_path / "saved", failed, force=True)
    loaded = load(tmp_path / "saved")
    assert not loaded.success and np.isnan(loaded.error)
    with pytest.raises(ValueError, match="force=True"):
        export_policy(loaded, tmp_path / "p.c")
    export_policy(loaded, tmp_path / "p.c", force=True)
    assert "FAILED" in (tmp_path / "p.c").read_text()


def test_bad_calls(tmp_path, monkeypatch):
    solution = StandIn(jnp.sin)
    with pytest.raises(TypeError, match="save\\(path, solution\\)"):
        save(solution, tmp_path / "saved")
    with pytest.raises(ValueError, match="batch"):
        save(tmp_path / "saved", StandIn(jnp.sin, success=np.ones(2, bool)))
    with pytest.raises(ValueError, match=".py for NumPy"):
        export_policy(solution, tmp_path / "p.txt")
    with pytest.raises(FileNotFoundError, match="no folder"):
        save(tmp_path / "missing" / "saved", solution)
    monkeypatch.setattr(to_c, "MAX_STACK_BYTES", 8)
    with pytest.raises(ValueError, match="stack"):
        export_policy(solution, tmp_path / "p.c")
    monkeypatch.setattr(container, "MAX_BYTES", 100)
    with pytest.raises(ValueError, match="limit"):
        save(tmp_path / "saved", solution)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda b: b"", "truncated"),
        (lambda b: b[:20], "truncated"),
        (lambda b: b[: len(b) // 2], "truncated"),
        (lambda b: b[:-1], "truncated"),
        (lambda b: b + b"\0", "corrupt"),
        (lambda b: b[:-99] + bytes([b[-99] ^ 1]) + b[-98:], "corrupt"),
        (lambda b: b"time,angle\n0,1\n", "not a file written by"),
        (lambda b: b[:8] + struct.pack("<I", container.VERSION + 1) + b[12:], "newer"),
        (lambda b: b[:20] + struct.pack("<Q", 2**40) + b[28:], "limit of 256 MiB"),
    ],
)
def test_damaged_files(saved, damage, message, tmp_path):
    (tmp_path / "damaged").write_bytes(damage(saved.read_bytes()))
    with pytest.raises(ValueError, match=message):
        load(tmp_path / "damaged")


@pytest.mark.parametrize(
    "change",
    [{"op": "load"}, {"args": [999]}, {"name": "x"}, {"shape": [7]}, {"shape": [2**40]}],
)
def test_malformed_programs_with_a_good_checksum(saved, change, tmp_path):
    text, data = container.read(saved)
    header = json.loads(text)
    header["policy"]["block"][-1].update(change)
    text = json.dumps(header).encode()
    content = saved.read_bytes()[:12] + struct.pack("<QQ", len(text), len(data)) + text + data
    (tmp_path / "malformed").write_bytes(content + hashlib.sha256(content).digest())
    with pytest.raises(ValueError, match="no valid solution"):
        load(tmp_path / "malformed")
