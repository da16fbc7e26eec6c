"""The resnet workload in JAX, with NHWC images, HWIO kernels, and batch statistics from one pass."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax_gpt import State, Weights, adamw, linear, mean_loss

MOMENTUM = 0.1


def forward(weights: Weights, running: Weights, x: Array) -> tuple[Array, Weights]:
    """The logits, and the new running statistics."""
    running = dict(running)

    def conv_norm(x: Array, conv: str, norm: str) -> Array:
        layouts = ("NHWC", "HWIO", "NHWC")
        x = lax.conv_general_dilated(x, weights[f"{conv}.weight"], (1, 1), "SAME", dimension_numbers=layouts)
        mean, count = x.mean((0, 1, 2)), x.size // x.shape[-1]
        variance = jnp.maximum(jnp.square(x).mean((0, 1, 2)) - jnp.square(mean), 0)
        for name, value in ("mean", mean), ("var", variance * (count / (count - 1))):
            key = f"{norm}.running_{name}"
            running[key] = (1 - MOMENTUM) * running[key] + MOMENTUM * value
        return (x - mean) * (lax.rsqrt(variance + 1e-5) * weights[f"{norm}.weight"]) + weights[f"{norm}.bias"]

    def residual(x: Array, name: str) -> Array:
        hidden = jax.nn.relu(conv_norm(x, f"{name}.body.0", f"{name}.body.1"))
        return jax.nn.relu(x + conv_norm(hidden, f"{name}.body.3", f"{name}.body.4"))

    x = residual(jax.nn.relu(conv_norm(x, "0", "1")), "3")
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    x = residual(jax.nn.relu(conv_norm(x, "5", "6")), "8")
    return linear(weights, "11", x.mean((1, 2))), running


@partial(jax.jit, donate_argnames=("state", "running"))
def train_step(
    state: State, running: Weights, images: Array, targets: Array, rate: float, count: int
) -> tuple[State, Weights, Array]:
    def objective(weights: Weights) -> tuple[Array, Weights]:
        logits, followed = forward(weights, running, images)
        return mean_loss(logits, targets), followed

    (loss, running), gradients = jax.value_and_grad(objective, has_aux=True)(state[0])
    return adamw(state, gradients, rate, count), running, loss
