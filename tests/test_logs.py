"""Model-free learning from logs. Most cases share the chain's shapes and compiled programs."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import signal

import ipijax as ipi
from benchmarks import recordings
from benchmarks.recordings import CHAIN, best_gain, chain, excess_cost, gain_of, regulator
from ipijax.logs import sized
from ipijax.logs.scales import Scales, sensor_noise
from ipijax.logs.sliding import slide
from ipijax.logs.steps import read_steps
from ipijax.logs.timing import find_timing

PROBLEM = regulator(3, 1)
PLAIN = ipi.Problem(None, lambda x, u, args: -x @ x - u @ u, PROBLEM.states)
COUPLED = dataclasses.replace(PROBLEM, dynamics=ipi.ControlAffine(None, lambda x, args: CHAIN[1]))
UNSTABLE = np.array([[0.0, 1, 0], [0, 0, 1], [2, 1, 0.5]]), CHAIN[1]
STATES = np.random.default_rng(0).uniform(-1, 1, (100, 3))
LINE = ipi.Box([-1.0], [1.0])
# The mean return of `recordings.swing_up` for the solution with the model.
BEST_SWING_UP = -1.568


def under_feedback(seed, noise, dither):
    rng = np.random.default_rng(seed)
    inputs = dither * recordings.levels(rng, (4, 501, 1), 25)
    starts, gain = rng.uniform(-1, 1, (4, 3)), np.array([[0.5, 1.5, 1.0]])
    return recordings.record(recordings.exactly(CHAIN), starts, inputs, rng, noise, gain)


def assert_optimal(solution, gain=None, within=1e-4):
    assert solution.success
    expected = best_gain(CHAIN) if gain is None else gain
    np.testing.assert_allclose(gain_of(solution), expected, atol=within, rtol=0)


@pytest.mark.parametrize(
    ("problem", "method", "name"),
    [
        (PROBLEM, ipi.ICPI(), "ICPI"),
        (PLAIN, ipi.IAPI(), "IAPI"),
        (PLAIN, ipi.IQPI(), "IQPI"),
        (COUPLED, ipi.IEPI(), "IEPI"),
    ],
)
def test_each_method_finds_the_optimal_gain(problem, method, name):
    solution = ipi.solve(problem, method, data=chain(0))
    assert (solution.method.name, solution.route, solution.model) == (name, "model-free", None)
    assert_optimal(solution)
    cost = np.sum(STATES @ recordings.cost_matrix(CHAIN, best_gain(CHAIN)) * STATES, axis=1)
    np.testing.assert_allclose(solution.value(STATES), -cost, atol=1e-4 * np.ptp(cost))
    noisy = ipi.solve(problem, method, data=chain(0, 0.01))
    assert excess_cost(CHAIN, gain_of(noisy)) < 1e-3


@pytest.mark.parametrize(("noise", "most"), [(0.001, 1e-5), (0.01, 1e-3), (0.03, 1e-2)])
def test_excess_cost_under_sensor_noise(noise, most):
    for seed in range(1, 4):
        assert (
            excess_cost(CHAIN, gain_of(ipi.solve(PROBLEM, ipi.ICPI(), data=chain(seed, noise))))
            < most
        )


def test_an_unstable_plant_needs_no_stabilising_start():
    logs = recordings.bursts(UNSTABLE, 0, 30)
    assert_optimal(ipi.solve(PROBLEM, ipi.ICPI(), data=logs), best_gain(UNSTABLE), within=1e-3)


def test_a_discount():
    assert_optimal(
        ipi.solve(regulator(3, 1, 0.5), ipi.ICPI(), data=chain(0)), best_gain(CHAIN, 0.5)
    )


def test_a_discounted_plant_need_not_rest_at_the_goal():
    (log,) = chain(0)
    biased = ipi.Episode(log.t, log.x, log.u - 0.5)
    assert ipi.solve(regulator(3, 1, 0.5), ipi.ICPI(), data=biased).policy(np.zeros(3))[0] < -0.1


def test_two_input_levels_are_enough():
    rng = np.random.default_rng(0)
    inputs = np.sign(recordings.levels(rng, (1, 2001, 1), 50))
    logs = recordings.record(recordings.exactly(CHAIN), np.zeros((1, 3)), inputs, rng)
    assert_optimal(ipi.solve(PLAIN, ipi.IAPI(), data=logs))


def test_units_and_origins_do_not_matter():
    (log,), unit, origin = chain(0), np.array([1e3, 1e-3, 1]), np.array([5e4, 0, -300])

    def cost(x, args):
        return -1e5 * jnp.sum(((x - origin) / unit) ** 2)

    reward = ipi.Separable(cost, ipi.QuadraticPenalty(1e5 / 20**2))
    problem = ipi.Problem(None, reward, ipi.Box(origin - unit, origin + unit))
    scaled = ipi.Episode(log.t / 1e3, origin + unit * log.x, 20 * log.u)
    solution = ipi.solve(problem, ipi.ICPI(ridge=1e-14), data=scaled)
    assert solution.method.plan.fitter.ridge == 1e-14
    gain = -solution.policy(origin + np.diag(unit)).T / 20
    np.testing.assert_allclose(gain, best_gain(CHAIN), atol=1e-4)


def test_gaps_missing_values_and_repeated_rows():
    (log,), rng = chain(0), np.random.default_rng(0)
    t, x, u = log.t.copy(), log.x.copy(), log.u.copy()
    for column in (t, x[:, 1], u):
        column[rng.random(len(t)) < 0.01] = np.nan
    rows = np.delete(np.arange(len(t)), [*range(680, 760), 150, 1050])
    rows = np.sort(np.concatenate([rows, rows[::37]]))
    parts = [ipi.Episode(t[part], x[part], u[part]) for part in np.split(rows, [1, 3, 1300])]
    assert_optimal(ipi.solve(PROBLEM, ipi.ICPI(), data=parts))


def test_sampled_inputs_at_uneven_times():
    t = np.cumsum(np.random.default_rng(0).uniform(0.005, 0.015, 2000))
    rates = 1j * np.array([0.3, 0.7, 1.3, 2.1])
    responses = [np.linalg.solve(rate * np.eye(3) - CHAIN[0], CHAIN[1][:, 0]) for rate in rates]
    waves = np.exp(np.outer(t, rates))
    log = ipi.Episode(t, (waves @ responses).real, waves.sum(1).real, hold=False)
    assert_optimal(ipi.solve(PROBLEM, ipi.ICPI(), data=log))


def test_pushes_that_were_not_logged_lose_their_weight():
    rng = np.random.default_rng(0)
    inputs = recordings.levels(rng, (30, 101, 1), 10)
    pushes = np.zeros_like(inputs)
    pushes[[4, 19], 40:60] = 5
    starts = rng.uniform(-1, 1, (30, 3))
    logs = recordings.record(recordings.exactly(CHAIN), starts, inputs + pushes, rng, 0.001)
    logs = [ipi.Episode(log.t, log.x, u) for log, u in zip(logs, inputs, strict=True)]
    solution = ipi.solve(PROBLEM, ipi.ICPI(ipi.Polynomials(2)), data=logs)
    assert excess_cost(CHAIN, gain_of(solution)) < 1e-3


@pytest.mark.parametrize("noise", [0.0, 0.01])
def test_pure_feedback_is_refused(noise):
    with pytest.raises(ipi.SolveError, match="dither") as caught:
        ipi.solve(PROBLEM, ipi.ICPI(), data=under_feedback(0, noise, 0.0))
    assert caught.value.solution.result == ipi.Code.UNEXCITED


@pytest.mark.parametrize("rows", [20, -12])
def test_a_delayed_input_is_refused_and_measured(rows):
    (log,) = chain(0, 0.01)
    shifted = ipi.Episode(log.t, log.x, np.roll(log.u, -rows, axis=0))
    solution = ipi.solve(PROBLEM, ipi.ICPI(ipi.Polynomials(2)), data=shifted, throw=False)
    assert solution.result == ipi.Code.DELAYED
    assert solution.verdict.delay == pytest.approx(0.01 * rows, abs=0.011)


def test_a_delay_is_found_on_a_nonlinear_plant_and_only_where_there_is_one():
    box, logs = ipi.systems.pendulum().states, recordings.pendulum(0, 0.01)
    for rows in (0, 4):
        shifted = [ipi.Episode(log.t[4:], log.x[:-4], log.u[rows:][:97]) for log in logs]
        steps = read_steps(shifted, box, 1)
        timing = find_timing(steps, box, Scales.of(steps, box))
        assert timing.clear == (rows > 0)
        assert (timing.delay, timing.lag) == pytest.approx((0.01 * rows, 0), abs=0.005)


def test_a_lag_is_refused_and_measured():
    (log,) = chain(0, 0.002)
    kept = np.exp(-0.01 / 0.3)
    x = signal.lfilter([1 - kept], [1, -kept], log.x, axis=0)
    lagging = ipi.Episode(log.t, x, log.u)
    solution = ipi.solve(PROBLEM, ipi.ICPI(ipi.Polynomials(2)), data=lagging, throw=False)
    assert solution.result == ipi.Code.DELAYED and "lag by" in str(solution)
    assert solution.verdict.delay + solution.verdict.lag == pytest.approx(0.3, abs=0.04)


def test_windows_are_short_enough_to_show_pulses_under_feedback():
    rng, gain = np.random.default_rng(0), np.array([[60.0, 47, 12]])
    pulses = 20 * np.sign(recordings.levels(rng, (1, 4001, 1), 100))
    pulses *= (np.arange(4001) % 100 < 4)[:, None]
    pulses = pulses - np.roll(pulses, 4, axis=1)
    logs = recordings.record(recordings.exactly(CHAIN), np.zeros((1, 3)), pulses, rng, 0.002, gain)
    small = dataclasses.replace(PROBLEM, states=ipi.Box(logs[0].x.min(0), logs[0].x.max(0)))
    solution = ipi.solve(small, ipi.ICPI(ipi.Polynomials(2)), data=logs, throw=False)
    assert solution.verdict.excitation > 0.2


def test_dithered_feedback_succeeds_only_with_a_good_gain():
    outcomes = []
    for seed, dither in enumerate([0.003, 0.01, 0.03, 0.1, 0.3, 1.0]):
        solution = ipi.solve(
            PROBLEM, ipi.ICPI(), data=under_feedback(seed, 0.02, dither), throw=False
        )
        outcomes.append(bool(solution.success))
        assert not solution.success or excess_cost(CHAIN, gain_of(solution)) < 0.1
    assert outcomes[-1] and not outcomes[0]


def test_logs_that_cannot_determine_the_answer_are_refused():
    (log,), basis = chain(0), ipi.ICPI(ipi.Polynomials(2))
    for episode in (
        ipi.Episode(log.t[:2], log.x[:2], log.u[:2]),
        ipi.Episode(log.t, log.x * [1, 1, 0], log.u),
        ipi.Episode(log.t, log.x, chain(1)[0].u),
    ):
        assert not ipi.solve(PROBLEM, basis, data=episode, throw=False).success


def test_a_plant_that_cannot_be_stabilised_is_refused():
    plant = np.array([[0.2, 0, 0], [0, 0, 1], [0, -1, -1]]), CHAIN[1]
    assert not ipi.solve(
        PROBLEM, ipi.ICPI(), data=recordings.bursts(plant, 0, 30), throw=False
    ).success


def test_evaluation():
    gain = 0.7 * best_gain(CHAIN)
    matrix = recordings.cost_matrix(CHAIN, gain)
    cost = np.sum(STATES @ matrix * STATES, axis=1)
    found = ipi.evaluate(PROBLEM, lambda x: -gain @ x, data=chain(0))
    np.testing.assert_allclose(found.value(STATES), -cost, atol=1e-4 * np.ptp(cost))
    np.testing.assert_allclose(found.c(STATES), -2 * STATES @ matrix @ CHAIN[1], atol=1e-3)
    wrong = -gain
    unstable = ipi.evaluate(PROBLEM, lambda x: -wrong @ x, data=chain(0), throw=False)
    assert unstable.result == ipi.Code.INFINITE_COST


def test_settings_are_honoured_and_answers_repeat():
    logs = chain(2, 0.01)
    first = ipi.solve(PROBLEM, ipi.ICPI(), data=logs)
    for method in (ipi.ICPI(), first.method):
        np.testing.assert_array_equal(
            gain_of(ipi.solve(PROBLEM, method, data=logs)), gain_of(first)
        )
    chosen = ipi.solve(PROBLEM, ipi.ICPI(window=0.7), data=logs, iterations=7)
    assert (chosen.method.window, len(chosen.history)) == (0.7, 7)
    assert "held-out" in str(first)


def test_a_learned_controller_can_be_saved_and_exported(tmp_path):
    solution = ipi.solve(PROBLEM, ipi.ICPI(), data=chain(0))
    ipi.save(tmp_path / "controller", solution)
    expected = solution.policy(STATES)
    np.testing.assert_allclose(
        ipi.load(tmp_path / "controller").policy(STATES), expected, atol=1e-12
    )
    ipi.export_policy(solution, tmp_path / "controller.py")
    exec((tmp_path / "controller.py").read_text(), scope := {})
    np.testing.assert_allclose(scope["policy"](STATES[0]), expected[0], atol=1e-9)


@pytest.mark.slow
def test_swing_up_from_noisy_logs_with_wrapped_angles():
    problem = dataclasses.replace(ipi.systems.pendulum(), dynamics=None)
    logs = [
        ipi.Episode(log.t, np.asarray(problem.states.wrap(log.x)), log.u)
        for log in recordings.pendulum(0, 0.01)
    ]
    mean, upright = recordings.swing_up(ipi.solve(problem, ipi.ICPI(), data=logs).policy)
    assert mean > BEST_SWING_UP - 0.22
    assert upright > 0.95


@pytest.mark.parametrize(
    ("problem", "method", "data", "error", "words"),
    [
        (PROBLEM, ipi.IPI(), chain(0), ValueError, "on-policy"),
        (PROBLEM, ipi.IEPI(), chain(0), ValueError, "coupling"),
        (regulator(2, 1), None, chain(0), ValueError, "2 states"),
        (regulator(3, 2), None, chain(0), ValueError, "2 actions"),
        (PROBLEM, None, [], ValueError, "empty"),
        (PROBLEM, None, [np.zeros((5, 3))], TypeError, "Episode"),
        (PROBLEM, None, ipi.Episode([0, 1], np.full((2, 3), np.nan), [0, 0]), ValueError, "usable"),
    ],
)
def test_malformed_requests(problem, method, data, error, words):
    with pytest.raises(error, match=words):
        ipi.solve(problem, method, data=data)


def test_the_logs_give_the_number_of_actions_only_if_the_problem_does_not():
    logs = ipi.Episode([0, 1], np.zeros((2, 3)), np.zeros((2, 2)))
    assert sized(PLAIN, [logs]).actions.size == 2
    assert sized(PROBLEM, [logs]) is PROBLEM


def test_a_transform_is_refused():
    with pytest.raises(ValueError, match="outside the transform"):
        jax.jit(lambda: ipi.solve(PROBLEM, ipi.ICPI(), data=chain(0)).error)()


def test_no_step_crosses_a_gap_a_missing_value_or_a_reset():
    t = np.delete(np.arange(400.0), [100])
    x = np.where(t < 300, t, t - 250) / 400
    x[200] = np.nan
    steps = read_steps(ipi.Episode(t, x, t), LINE, 1)
    np.testing.assert_allclose(steps.x[:, 1] - steps.x[:, 0], 1 / 400)
    assert np.diff(steps.bounds).tolist() == [99, 99, 97, 99]
    tapers = slide(steps, 30.0).matrix().toarray()
    assert all(len(set(steps.run[taper > 0])) == 1 for taper in tapers)


def test_a_change_of_rate_is_not_a_gap():
    t = np.cumsum(np.repeat([0.01, 0.05], 100))
    assert len(read_steps(ipi.Episode(t, t / 10, t), LINE, 1).dt) == 199


def test_sensor_noise_is_measured():
    (clean,), noisy = chain(0), chain(0, 0.01)
    found = sensor_noise(read_steps(noisy, PROBLEM.states, 1), PROBLEM.states)
    np.testing.assert_allclose(found, np.std(noisy[0].x - clean.x, axis=0), rtol=0.15)


def test_the_noise_of_a_coarse_sensor_is_measured():
    (log,) = chain(0)
    coarse = ipi.Episode(log.t, np.round(log.x / 0.1) * 0.1, log.u)
    found = sensor_noise(read_steps(coarse, PROBLEM.states, 1), PROBLEM.states)
    np.testing.assert_allclose(found, np.std(coarse.x - log.x, axis=0), rtol=0.15)
