"""Design a plant by gradient: the damper that makes an actively controlled mass cheapest to run."""

import jax
import jax.numpy as jnp
import optax

import ipijax as ipi

jax.config.update("jax_enable_x64", True)

PRICE = 0.2  # Of one unit of damping.
DISTURBED = jnp.array([[1.0, 0.0], [0.0, 1.0]])


def plant(damping):
    return ipi.lqr_problem([[0, 1], [-1, -damping]], [[0], [1]], jnp.eye(2), 4.0)


method = ipi.solve(plant(0.1)).method


@jax.jit
@jax.value_and_grad
def cost(log_damping):
    damping = jnp.exp(log_damping)
    return PRICE * damping - ipi.solve(plant(damping), method).value(DISTURBED).mean()


optimizer, log_damping = optax.adam(0.15, b1=0.5), jnp.log(jnp.float64(0.1))
state = optimizer.init(log_damping)
for step in range(61):
    total, slope = cost(log_damping)
    if step % 10 == 0:
        print(f"step {step:2}: damping {jnp.exp(log_damping):.3f}, cost {total:.4f}")
    update, state = optimizer.update(slope, state)
    log_damping += update
