"""Derivatives of the value, from the closed loop and not from the fit.

A basis is chosen to hold the value, and may be far too poor for its derivative. The return of the
simulated loop has no such limit. It has the optimal value's derivative too if the policy is very
nearly optimal, and otherwise `ipijax.core.envelope` finds that.
"""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jaxtyping import PyTree

from ipijax.core.derivatives import differentiable_if, tied_to
from ipijax.core.envelope import Extremal, extremal
from ipijax.flow.field import closed_loop_rates, closing_share, held_step
from ipijax.flow.solvers import march
from ipijax.problem.barrier import Barrier
from ipijax.problem.goal import Units
from ipijax.problem.plant import Plant
from ipijax.tracing.types import (
    Action,
    Array,
    Flag,
    Policy,
    Scalar,
    State,
    Value,
)

# Steps come in blocks, of which only those needed are run, and each is recomputed in reverse mode.
_BLOCK, _MOST_BLOCKS, _LEAST_BLOCKS = 128, 128, 4
_STEPS_IN_A_TIME_SCALE = 64
# A simulation that misses the value by this share of its range has lost the path.
_LOST = 0.05


class Loop(eqx.Module):
    """A closed loop, with what is needed to differentiate its return.

    Attributes:
        value: The value as it is reported.
        critic: The fitted value.
        duration: How long the return takes to stop depending on anything but its rest.
        ends: States where paths end.
        spread: The range of the value over the box.
        smooth: Whether the value is known to have second derivatives; ``None`` if known not to be.
        optimal: Whether the value is meant as the optimum's, and is not known to be smooth.
        switching: Whether the policy may jump.
    """

    plant: Plant
    policy: Policy
    value: Value
    critic: Value
    units: Units
    barrier: Barrier
    duration: Scalar
    ends: Array
    spread: Array
    smooth: Array | None
    optimal: bool = eqx.field(static=True)
    two_speed: bool = eqx.field(static=True)
    stiff: bool = eqx.field(static=True)
    switching: bool = eqx.field(static=True)

    def __call__(self, x: State) -> Array:
        """The value, with the derivatives of the simulated return."""
        return _value(self, x)

    def simulated(self, x: State) -> Array:
        """A function whose derivatives are the return's."""
        if not self.optimal:
            endless = self.switching and self.plant.ending is None
            return self.by_costate(x) if endless else self.by_path(x)
        if self.smooth is None:
            return self.by_optimum(x)
        return jax.lax.cond(self.smooth, Loop.by_path, Loop.by_optimum, self, x)

    def resting_action(self, x: State) -> Action:
        """The action that holds the goal, or if there is none the policy's at x."""
        regulator = getattr(self.policy, "regulator", None)
        if regulator is None:
            return self.policy(x)
        return jnp.where(regulator.steady, regulator.near(x).action, self.policy(x))

    def extremal(self, x: State) -> Extremal:
        """The optimal path near the policy's."""
        parts = (
            self.barrier.soften(self.plant),
            self.units,
            self.policy,
            self.critic,
            x,
            self.duration,
        )
        return extremal(*stop_gradient(parts), self.two_speed)

    def by_optimum(self, x: State) -> Array:
        """The return of that path."""
        path = self.extremal(x)
        envelope = self.envelope(path, self.plant, x)
        return path.values[0] + (envelope - stop_gradient(envelope))

    def envelope(self, path: Extremal, plant: Plant, x: State) -> Scalar:
        """A number with the optimum's derivatives. The barrier's slope is a constraint's price."""
        return path.envelope(stop_gradient(self.barrier).soften(plant), x, self.two_speed)

    def by_path(self, x: State) -> Array:
        """The return itself. A switch makes its derivative that of the solver's chatter."""
        plant, rate = self.plant, self.plant.discount_rate

        def block(h: Scalar, begin: Scalar, state: tuple[Array, Flag]) -> tuple[Array, Flag]:
            def field(t: Array, y: Array) -> Array:
                return jnp.append(*closed_loop_rates(plant, self.policy, begin + t, y[:-1]))

            ys = march(field, state[0], _BLOCK * h, _BLOCK, "rodas3" if self.stiff else "rk4")
            if plant.ending is None:
                return ys[-1], state[1]
            share, ends = closing_share(jax.vmap(plant.ending.gaps)(ys[:, :-1]))
            y = jax.vmap(jnp.interp, (None, None, 1))(share, np.linspace(0, 1, _BLOCK + 1), ys)
            paid = jnp.exp(-rate * (begin + share * _BLOCK * h)) * plant.ending.paid(y[:-1])
            return jnp.where(state[1], state[0], y.at[-1].add(ends * paid)), state[1] | ends

        def samples(h: Scalar, begin: Scalar, state: tuple[Array, Flag]) -> tuple[Array, Flag]:
            def advance(now: tuple[Array, Flag], t: Scalar) -> tuple[tuple[Array, Flag], None]:
                x, so_far = now[0][:-1], now[0][-1]
                end, earned, keep = held_step(plant, x, self.policy(x), h, self.stiff)
                y = jnp.append(end, so_far + jnp.exp(-rate * t) * earned)
                return (jnp.where(now[1], now[0], y), now[1] | (keep == 0)), None

            return jax.lax.scan(advance, state, begin + h * np.arange(_BLOCK))[0]

        resolved = self.stiff or self.switching or plant.sampling
        fastest = 0.0 if resolved else stop_gradient(self)._fastest_at_rest()
        start = jnp.append(x, 0.0), jnp.array(False)
        (end, ended), elapsed = self._in_blocks(
            samples if plant.sampling else block, start, 2 * fastest
        )
        x = end[:-1]
        resting = plant.reward(x, self.policy(x)) / jnp.where(rate > 0, rate, 1)
        remainder = jnp.where(rate > 0, resting, stop_gradient(self.critic)(x))
        return end[-1] + jnp.where(ended, 0, jnp.exp(-rate * elapsed) * remainder)

    def by_costate(self, x: State) -> Array:
        """A sum whose derivative is ∫ exp(−ρt) ∂H/∂p dt, with the critic's slope as the costate."""
        rate, critic = self.plant.discount_rate, stop_gradient(self.critic)

        def block(h: Scalar, begin: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            def advance(x: State, _: None) -> tuple[Array, Array]:
                end, earned, keep = held_step(self.plant, x, self.policy(x), h, self.stiff)
                return stop_gradient(end), earned + keep * critic(end)

            x, terms = jax.lax.scan(advance, state[0], length=_BLOCK)
            weights = stop_gradient(jnp.exp(-rate * (begin + h * np.arange(_BLOCK))))
            return x, state[1] + weights @ terms, jnp.mean(terms) / h

        start = x, jnp.zeros(()), jnp.zeros(())
        (_, total, last), elapsed = self._in_blocks(
            block, start, _STEPS_IN_A_TIME_SCALE / self.units.time
        )
        return total + last * stop_gradient(jnp.where(rate > 0, jnp.exp(-rate * elapsed) / rate, 0))

    def _in_blocks(
        self, block: Callable[..., PyTree], start: PyTree, rate: Scalar | float
    ) -> tuple[Any, Array]:
        """Run blocks of at least ``rate`` steps to a unit of time. Also gives the time taken."""
        rate = jnp.maximum(rate, _STEPS_IN_A_TIME_SCALE / self.units.time)
        rate = 1 / self.plant.sampling.time if self.plant.sampling else rate
        count = jnp.clip(jnp.ceil(self.duration * rate / _BLOCK), _LEAST_BLOCKS, _MOST_BLOCKS)
        length = _BLOCK * self.plant.held(self.duration / count / _BLOCK)
        count, length = stop_gradient((count, length))

        @jax.checkpoint
        def advance(state: Any, k: Array) -> tuple[PyTree, None]:
            run = functools.partial(block, length / _BLOCK, k * length)
            return jax.lax.cond(k < count, run, lambda state: state, state), None

        return jax.lax.scan(advance, start, jnp.arange(float(_MOST_BLOCKS)))[0], count * length

    def _fastest_at_rest(self) -> Array:
        """A bound on the loop's poles where it dwells, which an explicit step must resolve."""
        radius = self.plant.states.radius

        def bound(x: State) -> Array:
            jacobian = jax.jacfwd(lambda x: self.plant.dynamics(x, self.policy(x)))(x)
            jacobian *= radius[None, :] / radius[:, None]
            return jnp.sqrt(jnp.linalg.norm(jacobian @ jacobian))

        return jnp.nan_to_num(jnp.nanmedian(jax.vmap(bound)(self.ends)), posinf=0)


@jax.custom_jvp
def _value(loop: Loop, x: State) -> Array:
    return loop.value(x)


@_value.defjvp
def _value_jvp(primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    loop, value = primals[0], _value(*primals)
    earned, slope = jax.jvp(Loop.simulated, primals, tangents)
    lost = (loop.optimal or not loop.switching) and ~(
        jnp.abs(earned - value) <= _LOST * loop.spread
    )
    # Differentiating steps twice misses what a kink adds, so that is done for smooth values only.
    one = differentiable_if(loop.smooth is not None and loop.smooth, tied_to(primals, jnp.ones(())))
    return value, slope * one * jnp.where(lost, jnp.nan, 1.0)
