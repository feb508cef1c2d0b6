"""Models of logs, and the controllers that come from them. The truth is the simulated plant."""

import dataclasses
import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import linalg, optimize, signal

import ipijax as ipi
from benchmarks import recordings, rigs
from benchmarks.recordings import CHAIN, best_gain, chain, excess_cost, gain_of, regulator
from tests.test_logs import BEST_SWING_UP, COUPLED, PROBLEM, STATES, under_feedback

ACTIONS = np.random.default_rng(1).uniform(-1, 1, (100, 1))


def assert_chain(model, within):
    rates = [model.dynamics(x, u, None) for x, u in zip(STATES[:20], ACTIONS, strict=False)]
    expected = STATES[:20] @ CHAIN[0].T + ACTIONS[:20] @ CHAIN[1].T
    np.testing.assert_allclose(rates, expected, atol=within)


def late_chain(delay, sensor, seed=0):
    rng = np.random.default_rng(seed)
    rig = rigs.Rig(lambda x, u: x @ CHAIN[0].T + u @ CHAIN[1].T, 3, None, delay, sensor)
    inputs = recordings.levels(rng, (1, 2001, 1), 25)
    y, u = rig.run(lambda k, y: inputs[:, k], np.zeros((1, 3)), 2001)
    noise = 0.005 * y.std((0, 1)) * rng.standard_normal(y[0].shape)
    return rig, ipi.Episode(rigs.STEP * np.arange(2001), y[0] + noise, u[0])


def best_static_gain(delay, sensor):
    """For the late chain, by a direct search on the cost that a Lyapunov equation gives."""
    eye, size = np.eye(3), 6 + delay
    motion = np.block([[CHAIN[0], 0 * eye, CHAIN[1]], [eye / sensor, -eye / sensor, 0 * CHAIN[1]]])
    step = linalg.expm(rigs.STEP * np.vstack([motion, np.zeros(7)]))[:6]
    read, loop = np.eye(3, size, 3), np.eye(size, k=-1)
    loop[:6] = np.hstack([step[:, :6], np.zeros((6, delay - 1)), step[:, 6:]])

    def cost(gain):
        loop[6] = asked = -gain @ read
        start = np.vstack([eye, eye, np.tile(-gain, (delay, 1))])
        P = linalg.solve_discrete_lyapunov(loop.T, read.T @ read + np.outer(asked, asked))
        return np.trace(start.T @ P @ start) if max(abs(np.linalg.eigvals(loop))) < 1 else np.inf

    return optimize.minimize(cost, best_gain(CHAIN)[0] / 3, method="Nelder-Mead").x


def test_clean_logs_give_the_plant_and_the_optimal_gain():
    solution = ipi.solve(PROBLEM, data=chain(0))
    assert solution.route == "model-based" and "model-based" in str(solution)
    assert_chain(solution.model, 1e-6)
    np.testing.assert_allclose(gain_of(solution), best_gain(CHAIN), atol=1e-6)
    cost = np.sum(STATES @ recordings.cost_matrix(CHAIN, best_gain(CHAIN)) * STATES, axis=1)
    np.testing.assert_allclose(solution.value(STATES), -cost, atol=1e-5 * np.ptp(cost))
    again = ipi.solve(PROBLEM, solution.method, data=iter(chain(0)))
    np.testing.assert_array_equal(gain_of(again), gain_of(solution))


def test_noisy_logs_cost_less_than_by_least_squares_and_lqr():
    logs = [chain(seed, 0.01) for seed in range(6)]
    ours = [excess_cost(CHAIN, gain_of(ipi.solve(PROBLEM, data=log))) for log in logs]
    theirs = [excess_cost(CHAIN, recordings.identified_gain(log[0])) for log in logs]
    assert np.mean(ours) < np.mean(theirs)


def test_a_model_prints_its_equations_and_its_errors():
    (clean,), noisy = chain(0), chain(0, 0.01)
    model = ipi.identify(PROBLEM, noisy)
    np.testing.assert_allclose(model.errors, np.std(noisy[0].x - clean.x, axis=0), rtol=0.15)
    first = str(model).splitlines()[1].split()
    assert (first[0], float(first[2]), first[3:]) == ("x0'", pytest.approx(1, abs=0.01), ["x1"])
    assert model.delay == 0 and not model.lag.any()


@pytest.mark.slow
def test_glitches_and_pushes_do_not_spoil_the_model():
    (log,), rng = chain(0, 0.01), np.random.default_rng(0)
    x, u = log.x + 2 * rng.normal(size=log.x.shape) * (rng.random(log.x.shape) < 0.03), log.u.copy()
    u[500:560] += 3
    assert_chain(ipi.identify(PROBLEM, ipi.Episode(log.t, x, u)), 0.05)


@pytest.mark.slow
def test_units_and_origins_do_not_matter():
    (log,), unit, origin = chain(0, 0.001), np.array([1e3, 1e-3, 1]), np.array([5e4, 0, -300])
    reward = lambda x, u, args: -jnp.sum(((x - origin) / unit) ** 2) - u @ u  # noqa: E731
    problem = ipi.Problem(None, reward, ipi.Box(origin - unit, origin + unit), discount_rate=1.0)
    model = ipi.identify(problem, ipi.Episode(log.t / 1e3, origin + unit * log.x, 20 * log.u))
    found = model.dynamics(origin + unit * STATES[0], 20 * ACTIONS[0]) / unit / 1e3
    np.testing.assert_allclose(found, CHAIN[0] @ STATES[0] + CHAIN[1] @ ACTIONS[0], atol=2e-3)


def test_columns_that_are_out_of_step_are_put_right():
    (log,) = chain(0, 0.01)
    solution = ipi.solve(PROBLEM, data=ipi.Episode(log.t, log.x, np.roll(log.u, 12, axis=0)))
    assert solution.verdict.delay == pytest.approx(-0.12, abs=0.005)
    assert excess_cost(CHAIN, gain_of(solution)) < 1e-4


def test_a_late_plant_gets_a_policy_and_a_value_that_allow_for_it(tmp_path):
    rig, log = late_chain(10, 0.3)
    solution = ipi.solve(PROBLEM, data=log)
    assert solution.model.delay == pytest.approx(0.2, abs=0.02)
    np.testing.assert_allclose(solution.model.lag, 0.3, atol=0.02)

    def costs(policy):
        y, u = rig.run(lambda k, y: np.asarray(policy(y)), STATES[:30], 3000)
        return rigs.STEP * (np.sum(y**2, axis=(1, 2)) + np.sum(u**2, axis=(1, 2)))

    ours, gain = costs(solution.policy), best_static_gain(10, 0.3)
    assert ours.mean() < 1.05 * costs(lambda y: -y @ gain[:, None]).mean()
    np.testing.assert_allclose(solution.value(STATES[:30]), -ours, atol=0.06 * np.ptp(ours))

    ipi.save(tmp_path / "late", solution)
    ipi.export_policy(solution, tmp_path / "late.py")
    exec((tmp_path / "late.py").read_text(), scope := {})
    copies = ipi.load(tmp_path / "late").policy, pickle.loads(pickle.dumps(solution)).policy
    for policy in (*copies, scope["policy"]):
        np.testing.assert_allclose(policy(STATES[0]), solution.policy(STATES[0]), atol=1e-9)


@pytest.mark.slow
def test_a_delay_that_no_lead_makes_up_for_is_refused():
    cheap = ipi.Separable(lambda x, args: -x @ x, ipi.QuadraticPenalty(np.array([1e-6])))
    problem = dataclasses.replace(PROBLEM, reward=cheap)
    assert ipi.solve(problem, data=late_chain(50, 0.3)[1], throw=False).result == ipi.Code.DELAYED


LAWS = {
    "clipped": lambda u: u.clip(-1, 1),
    "soft": np.tanh,
    "cubic": lambda u: u + u**3 / 20,
    "relay": np.sign,
    "dead band": lambda u: u - u.clip(-0.5, 0.5),
    "coarse": lambda u: np.round(2 * u) / 2,
}


@pytest.mark.parametrize("name", LAWS)
def test_pure_feedback_is_refused_even_if_it_is_not_linear(name):
    rng, law = np.random.default_rng(0), LAWS[name]
    rig, gain = late_chain(0, 0.0)[0], np.array([[1.0], [3], [2]])
    y, u = rig.run(lambda k, y: law(-y @ gain), rng.uniform(-1, 1, (4, 3)), 501)
    y += 0.003 * rng.standard_normal(y.shape)
    logs = [ipi.Episode(rigs.STEP * np.arange(501), *pair) for pair in zip(y, u, strict=True)]
    assert ipi.solve(PROBLEM, data=logs, throw=False).result == ipi.Code.UNEXCITED
    with pytest.raises(ipi.SolveError, match="dither"):
        ipi.identify(PROBLEM, logs)


@pytest.mark.slow
@pytest.mark.parametrize("wave", [lambda t: 1.0 * (t > 5), lambda t: np.sign(np.sin(t))])
def test_a_step_test_and_a_square_wave_are_not_taken_for_a_relay(wave):
    t, plant = 0.02 * np.arange(2000), (np.array([[0.0, 1], [-2, -1]]), np.array([[0.0], [2]]))
    x = signal.lsim((*plant, np.eye(2), np.zeros((2, 1))), wave(t), t, interp=False)[1]
    x += 0.002 * np.random.default_rng(0).normal(size=x.shape)
    model = ipi.identify(regulator(2, 1), ipi.Episode(t, x, wave(t)))
    np.testing.assert_allclose(
        model.dynamics(np.array([0.5, 0.2]), np.ones(1), None), [0.2, 0.8], atol=0.03
    )


@pytest.mark.slow
def test_gaps_missing_values_and_uneven_times_do_not_spoil_the_model():
    (log,), rng = chain(0, 0.003), np.random.default_rng(0)
    switches = np.append(True, np.diff(log.u[:, 0]) != 0)
    rows = np.setdiff1d(np.flatnonzero(switches | (rng.random(2001) < 0.9)), range(680, 760))
    x = np.where(rng.random(log.x.shape) < 0.003, np.nan, log.x)
    assert_chain(ipi.identify(PROBLEM, ipi.Episode(log.t[rows], x[rows], log.u[rows])), 0.02)


@pytest.mark.slow
def test_dithered_feedback_is_enough_and_a_known_coupling_needs_none():
    assert_chain(ipi.identify(PROBLEM, under_feedback(0, 0.01, 0.5)), 0.05)
    assert_chain(ipi.identify(COUPLED, under_feedback(0, 0.01, 0.0)), 0.05)


def test_logs_from_a_small_part_of_the_box_give_a_good_gain_or_a_refusal():
    (log,) = chain(0, 0.03)
    solution = ipi.solve(PROBLEM, data=ipi.Episode(log.t, log.x / 30, log.u / 30), throw=False)
    assert solution.result == ipi.Code.UNCOVERED or excess_cost(CHAIN, gain_of(solution)) < 0.01
    assert "the logs span" in str(solution)


def test_too_few_rows_and_too_many_weights_are_refused():
    (log,) = chain(0)
    with pytest.raises(ipi.SolveError, match="TOO_LITTLE_DATA"):
        ipi.identify(PROBLEM, ipi.Episode(log.t[:1000:50], log.x[:1000:50], log.u[:1000:50]))
    wide = recordings.bursts(recordings.random_plant(0, 30, 1), 0, 1)
    with pytest.raises(ValueError, match="at most 600"):
        ipi.identify(regulator(30, 1), wide)


@pytest.mark.slow
def test_the_numbers_of_given_dynamics_are_fitted():
    def dynamics(x, u, args):
        return jnp.array([x[1], x[2], u[0] / args["mass"] - args["poles"] @ x])

    guess = {"mass": 4, "poles": np.array([1.0, 0.0, 0.1]), "unused": 7.0}
    model = ipi.identify(
        dataclasses.replace(PROBLEM, dynamics=dynamics, args=guess), chain(0, 0.01)
    )
    assert model.args["mass"] == pytest.approx(1, abs=0.01) and model.args["unused"] == 7
    np.testing.assert_allclose(model.args["poles"], [0.1, 0.5, 0.7], atol=0.01)
    assert_chain(model, 0.02)
    assert "unused = 7, as given" in str(model)
    for mass in (0.0, np.nan):
        hopeless = dataclasses.replace(PROBLEM, dynamics=dynamics, args=guess | {"mass": mass})
        with pytest.raises(ValueError, match="finite guess"):
            ipi.identify(hopeless, chain(0, 0.01))


@pytest.mark.slow
def test_wrong_dynamics_give_way_to_a_better_model():
    def wrong(x, u, args):
        return jnp.array([x[1], x[2], args * u[0]])

    solution = ipi.solve(
        dataclasses.replace(PROBLEM, dynamics=wrong, args=1.0), data=chain(0, 0.01)
    )
    assert solution.model.kind != "given"
    assert excess_cost(CHAIN, gain_of(solution)) < 1e-4


@pytest.mark.slow
def test_a_missing_state_is_refused():
    (log,) = chain(0, 0.01)
    hidden = signal.lfilter([0.05], [1, -0.999], np.random.default_rng(0).normal(size=2001))
    logs = ipi.Episode(log.t, log.x[:, 2] + hidden, log.u)
    assert ipi.solve(regulator(1, 1), data=logs, throw=False).result == ipi.Code.UNEXPLAINED


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cartpole", "acrobot"])
def test_the_equations_of_a_mechanism_are_found(name):
    known = getattr(ipi.systems, name)()
    assert recordings.model_error(known, ipi.identify(*recordings.unknown(known, 0))) < 0.01


@pytest.mark.slow
def test_a_network_takes_what_no_term_holds():
    def cogging(x, u):
        return u - 0.5 * x + 0.6 * np.sin(7 * x)

    rng = np.random.default_rng(0)
    starts, inputs = rng.uniform(-1.5, 1.5, (60, 1)), 3 * recordings.levels(rng, (60, 101, 1), 10)
    logs = recordings.record(recordings.by_runge_kutta(cogging), starts, inputs, rng, 0.002)
    model, x = ipi.identify(regulator(1, 1, 1.0), logs), np.linspace(-1, 1, 21)[:, None]
    assert model.kind == "network" and "network" in str(model).splitlines()[1]
    np.testing.assert_allclose([model.dynamics(p, [1.0]) for p in x], cogging(x, 1), atol=0.06)


@pytest.mark.slow
def test_swing_up_from_few_noisy_logs():
    problem = dataclasses.replace(ipi.systems.pendulum(), dynamics=None)
    solution = ipi.solve(problem, data=recordings.pendulum(0, 0.01, 30))
    mean, upright = recordings.swing_up(solution.policy)
    assert mean > BEST_SWING_UP - 0.02 and upright > 0.99


@pytest.mark.slow
def test_no_success_on_a_random_rig_destabilises_it():
    rows = [rigs.trial(seed) for seed in range(1, 33, 8)]
    outcomes = [row["stable"] for row in rows if row["result"] == "SUCCESS"]
    assert outcomes and all(outcomes)


@pytest.mark.slow
def test_a_poor_model_with_no_solution_is_blamed_on_the_logs():
    assert rigs.trial(1188)["result"] in ("UNCERTAIN", "UNCOVERED")
