"""Llama in JAX: a training step, and a decoding step that updates its cache in place.

Norms, softmax and the loss are computed in float32. Keys and values are never repeated for grouped queries.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax_gpt import State, Weights, adamw, mean_loss

Cache = list[tuple[Array, Array]]  # Each layer's keys and values: [batch, key heads, positions, head].
Remember = Callable[[int, Array, Array], tuple[Array, Array]]


def rms_norm(x: Array, weight: Array) -> Array:
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-5) * weight).astype(x.dtype)


def rotated(x: Array, cos: Array, sin: Array) -> Array:
    first, second = jnp.split(x, 2, -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def attention(q: Array, k: Array, v: Array, positions: Array) -> Array:
    batch, heads, length, head = q.shape
    q = q.reshape(batch, k.shape[1], -1, length, head)
    scores = jnp.einsum("bhgqd,bhkd->bhgqk", q, k, preferred_element_type=jnp.float32) * head**-0.5
    weights = jax.nn.softmax(jnp.where(jnp.arange(k.shape[2]) <= positions[:, None], scores, -jnp.inf))
    return jnp.einsum("bhgqk,bhkd->bhgqd", weights.astype(v.dtype), v).reshape(batch, heads, length, head)


def block(
    weights: Weights, index: int, x: Array, positions: Array, head: int, remember: Remember | None
) -> Array:
    def weight(name: str) -> Array:
        return weights[f"blocks.{index}.{name}.weight"]

    angles = positions[:, None] * 10000.0 ** (jnp.arange(0, head, 2) / -head)
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    normal, width = rms_norm(x, weight("norm1")), x.shape[-1]
    q, k, v = (
        jnp.einsum("bti,hdi->bhtd", normal, weight(f"attention.{name}").reshape(-1, head, width))
        for name in "qkv"
    )
    q, k = rotated(q, cos, sin), rotated(k, cos, sin)
    if remember:
        k, v = remember(index, k, v)
    attended = attention(q, k, v, positions)
    x += jnp.einsum("bhtd,ohd->bto", attended, weight("attention.out").reshape(width, -1, head))
    normal = rms_norm(x, weight("norm2"))
    hidden = jax.nn.silu(normal @ weight("feed_forward.gate").T) * (normal @ weight("feed_forward.up").T)
    return x + hidden @ weight("feed_forward.down").T


def forward(
    weights: Weights, tokens: Array, positions: Array, head: int, remember: Remember | None = None
) -> Array:
    x = weights["embedding.weight"][tokens]
    for index in range(sum(name.endswith(".norm1.weight") for name in weights)):
        x = block(weights, index, x, positions, head, remember)
    return rms_norm(x, weights["norm.weight"]) @ weights["output.weight"].T


@partial(jax.jit, static_argnames="head", donate_argnames="state")
def train_step(
    state: State, inputs: Array, targets: Array, rate: float, count: int, head: int
) -> tuple[State, Array]:
    def objective(weights: Weights) -> Array:
        logits = forward(weights, inputs, jnp.arange(inputs.shape[1]), head)
        return mean_loss(logits.astype(jnp.float32), targets)

    loss, gradients = jax.value_and_grad(objective)(state[0])
    return adamw(state, gradients, rate, count), loss


@partial(jax.jit, donate_argnames=("cache", "tokens", "position"))
def decode_step(cache: Cache, tokens: Array, position: Array, weights: Weights) -> tuple[Cache, Array, Array]:
    cache = list(cache)

    def remember(index: int, k: Array, v: Array) -> tuple[Array, Array]:
        keys, values = cache[index]
        write = partial(lax.dynamic_update_slice_in_dim, start_index=position, axis=2)
        cache[index] = write(keys, k), write(values, v)
        return cache[index]

    logits = forward(weights, tokens, position[None], cache[0][0].shape[-1], remember)
    return cache, logits.argmax(-1), position + 1
