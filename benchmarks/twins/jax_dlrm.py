"""DLRM in JAX. The tables get no dense gradient: SGD adds to the rows that were looked up, in place."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax_gpt import Weights, linear


def perceptron(weights: Weights, name: str, x: Array) -> Array:
    for layer in range(sum(key.startswith(name) for key in weights) // 2):
        x = linear(weights, f"{name}.{2 * layer}", jax.nn.relu(x) if layer else x)
    return x


def objective(weights: Weights, pooled: list[Array], dense: Array, clicks: Array) -> Array:
    x = jax.nn.relu(perceptron(weights, "bottom", dense))
    features = jnp.stack([x, *pooled], 1)
    rows, columns = np.tril_indices(features.shape[1], -1)
    products = jnp.einsum("bfd,bgd->bfg", features, features)
    pairs = products.at[:, rows, columns].get(unique_indices=True, indices_are_sorted=True)
    logits = perceptron(weights, "top", jnp.concatenate([x, pairs], 1))[:, 0]
    return (jax.nn.softplus(logits) - logits * clicks).mean()


@partial(jax.jit, donate_argnames=("weights", "tables"))
def train_step(
    weights: Weights, tables: list[Array], dense: Array, sparse: Array, clicks: Array, rate: float
) -> tuple[Weights, list[Array], Array]:
    """`sparse` is [tables, indices in a bag, batch], so that no short dimension is padded to a tile."""
    pooled = [table[bags].sum(0) for table, bags in zip(tables, sparse, strict=True)]
    loss, (gradients, of_pooled) = jax.value_and_grad(objective, (0, 1))(weights, pooled, dense, clicks)
    tables = [
        table.at[bags].add(-rate * gradient)
        for table, bags, gradient in zip(tables, sparse, of_pooled, strict=True)
    ]
    return jax.tree.map(lambda weight, gradient: weight - rate * gradient, weights, gradients), tables, loss
