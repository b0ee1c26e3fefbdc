"""Small random models, which between them use a weight in every way that we can think of.

A layer is a function `(w, x) -> x` of activations whose axes are examples, time and features. Many
sizes are equal to one another and to the number of devices, so that no axis is known by its size.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import jaxopt_suite as js

WIDTH, VOCABULARY, DEPTH = 8, 16, 2
MATRIX, VECTOR = (WIDTH, WIDTH), (WIDTH,)


def standardised(x):
    return (x - x.mean((0, 1))) * lax.rsqrt(x.var((0, 1)) + 0.1)


def convolved(w, x, stride=1):
    """Grouped if the kernel has fewer inputs than `x`. It repeats what a stride leaves out."""
    numbers, groups = ("NWC", "WIO", "NWC"), WIDTH // w.shape[1]
    y = lax.conv_general_dilated(
        x, w.astype(x.dtype), (stride,), "SAME", None, None, numbers, groups
    )
    return jnp.repeat(y, stride, 1)[:, : x.shape[1]]


def attention(w, x):
    query, key, value = jnp.einsum("btd,sdhk->sbthk", x, w)
    return jax.nn.dot_product_attention(query, key, value).reshape(x.shape)


def recurrent(w, x):
    def cell(h, x):
        return (jnp.tanh(h @ w + x),) * 2

    return lax.scan(cell, jnp.zeros_like(x[:, 0]), x.swapaxes(0, 1))[1].swapaxes(0, 1)


@jax.custom_vjp
def clipping_gradient(x):
    return x


clipping_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.003, 0.003),))


@jax.custom_vjp
def product(w, x):
    """Its backward rule normalises the weight's gradient."""
    return x @ w


def product_backward(saved, g):
    for_w, for_x = jax.vjp(lambda w, x: x @ w, *saved)[1](g)
    return for_w * lax.rsqrt(jnp.sum(for_w**2) + 0.01), for_x


product.defvjp(lambda w, x: (x @ w, (w, x)), product_backward)


def iterated(fn, start):
    return lax.while_loop(lambda c: c[0] < 8, lambda c: (c[0] + 1, fn(c[1])), (0, start))[1]


def contraction(w, x, z):
    return jnp.tanh(z @ w / 8 + x)


@jax.custom_vjp
def fixed_point(w, x):
    return iterated(functools.partial(contraction, w, x), x)


def fixed_point_backward(saved, g):
    _, pull = jax.vjp(contraction, *saved)
    return pull(iterated(lambda u: g + pull(u)[2], g))[:2]


fixed_point.defvjp(lambda w, x: ((z := fixed_point(w, x)), (w, x, z)), fixed_point_backward)


@jax.custom_jvp
def root(a):
    return iterated(lambda r: (r + a / r) / 2, a)


root.defjvps(lambda tangent, result, _: tangent / (2 * result))


@jax.custom_jvp
def squashed(w, x):
    return jnp.tanh(x @ w)


squashed.defjvp(lambda at, by: (squashed(*at), by[1] @ at[0] + at[1] @ by[0]))  # Straight through.

LAYERS = {  # The shapes of each one's weights, and its function.
    "dense": ([MATRIX, VECTOR], lambda w, x: x @ w[0] + w[1]),
    "odd widths": ([(WIDTH, 5), (5, WIDTH), ()], lambda w, x: jnp.tanh(x @ w[0]) @ w[1] * w[2]),
    "tied": ([(WIDTH, 16)], lambda w, x: jnp.tanh(x @ w[0]) @ w[0].T),
    "sliced": ([(2 * WIDTH, WIDTH)], lambda w, x: x @ w[0][:WIDTH] * (x @ w[0][WIDTH:])),
    "reshaped": ([(4, 16)], lambda w, x: x @ w[0].reshape(MATRIX)),
    "unused": ([MATRIX, MATRIX], lambda w, x: x @ lax.stop_gradient(w[0])),
    "attention": ([(3, WIDTH, 2, WIDTH // 2)], lambda w, x: attention(w[0], x)),
    "recurrent": ([MATRIX], lambda w, x: recurrent(w[0], x)),
    "experts": (
        [(2, *MATRIX)],
        lambda w, x: jnp.einsum("btd,btde->bte", x, w[0][1 * (x[..., 0] > 0)]),
    ),
    "table": ([MATRIX], lambda w, x: x * jnp.take(w[0], x.argmax(-1), axis=0)),
    "positions": ([MATRIX], lambda w, x: x + w[0][jnp.arange(x.shape[1]) % WIDTH]),
    "convolution": ([(3, *MATRIX)], lambda w, x: convolved(w[0], x)),
    "strided": ([(2, WIDTH // 2, WIDTH)], lambda w, x: convolved(w[0], x, 2)),
    "depthwise": ([(3, 1, WIDTH)], lambda w, x: convolved(w[0], x)),
    "batch norm": ([MATRIX, VECTOR, VECTOR], lambda w, x: standardised(x @ w[0]) * w[1] + w[2]),
    "of the mean": ([MATRIX], lambda w, x: x * (x.mean(0) @ w[0])),
    "weight norm": (
        [MATRIX, VECTOR],
        lambda w, x: x @ (w[0] * w[1] / jnp.linalg.norm(w[0], axis=0)),
    ),
    "LoRA": ([MATRIX, (WIDTH, 2), (2, WIDTH)], lambda w, x: x @ (w[0] + w[1] @ w[2])),
    "gated by the batch": ([MATRIX], lambda w, x: x @ jnp.tanh(w[0] + x.mean((0, 1)))),
    "clipped weight gradient": ([MATRIX], lambda w, x: x @ clipping_gradient(w[0])),
    "clipped cotangent": ([MATRIX], lambda w, x: clipping_gradient(x @ w[0])),
    "custom_vjp": ([MATRIX], lambda w, x: product(w[0], x) + x @ w[0].T),
    "custom_vjp with loops": ([MATRIX], lambda w, x: fixed_point(w[0], x)),
    "custom_jvp": ([MATRIX], lambda w, x: squashed(w[0], x)),
    "custom_jvp with a loop": ([MATRIX], lambda w, x: x @ (w[0] / root(1 + w[0] ** 2))),
}


def scanned(layer, w, x, **options):
    return lax.scan(lambda x, w: (layer(w, x), None), x, w, **options)[0]


def indexed(layer, w, x):
    return lax.fori_loop(0, DEPTH, lambda i, x: layer(jax.tree.map(lambda a: a[i], w), x), x)


def adapted(layer, w, x):
    """With the weights that one step on this batch gives, as in meta-learning."""
    slopes = jax.grad(lambda w: jnp.mean(layer(w, x) ** 2))(w)
    return layer(jax.tree.map(lambda a, slope: a - slope / 4, w, slopes), x)


def pinned(layer, w, x):
    mesh = jax.sharding.get_abstract_mesh()
    return layer(w, x if mesh.empty else lax.with_sharding_constraint(x, jax.P(mesh.axis_names[0])))


STACKS = {  # Each takes a layer, and its weights with a further leading axis.
    "scan": scanned,
    "scan of remat": lambda f, w, x: scanned(jax.checkpoint(f), w, x),
    "reversed scan": functools.partial(scanned, reverse=True, unroll=2),
    "fori_loop": indexed,
    "ensemble": lambda f, w, x: jax.vmap(f, (0, None))(w, x).mean(0),
}
SECOND_ORDER = {
    "adapted": adapted,
    "input gradient": lambda f, w, x: jnp.tanh(jax.grad(lambda x: jnp.sum(jnp.sin(f(w, x))))(x)),
}
WRAPPERS = {
    **STACKS,
    **SECOND_ORDER,
    "shared": lambda f, w, x: f(w, f(w, x)),
    "shared in a scan": lambda f, w, x: lax.scan(lambda x, _: (f(w, x), None), x, length=2)[0],
    "remat": lambda f, w, x: jax.checkpoint(f)(w, x),
    "jit": lambda f, w, x: jax.jit(f)(w, x),
    "cond": lambda f, w, x: lax.cond(x[0, 0, 0] > 0, f, lambda w, x: -x, w, x),
    "vmap": lambda f, w, x: jax.vmap(lambda x: f(w, x[None])[0])(x),
    "time-major": lambda f, w, x: f(w, x.swapaxes(0, 1)).swapaxes(0, 1),
    "flattened": lambda f, w, x: f(w, x.reshape(-1, 1, WIDTH)).reshape(x.shape),
    "shifted": lambda f, w, x: f(w, jnp.roll(x, 1, 0)) + x,
    "pinned": pinned,
}
FEATURES = ["tied table", "running statistics", "negatives", "penalty", "token counts"]


def block(names):
    """The shapes and the function of a residual layer, in each of some wrappers in turn."""
    shapes, inner = LAYERS[names[0]]

    def layer(w, x):
        return 0.7 * x + jnp.tanh(inner(w, x))

    for name in names[1:]:
        layer = functools.partial(WRAPPERS[name], layer)
        shapes = [(DEPTH, *shape) for shape in shapes] if name in STACKS else shapes
    return shapes, layer


@dataclasses.dataclass(frozen=True)
class Model:
    """A table, some blocks and a head, which predict the next token."""

    blocks: list[list[str]]
    features: list[str]

    @classmethod
    def draw(cls, random):
        def names():
            layer = random.choice([*LAYERS])
            wrappers = random.sample([*WRAPPERS], random.choice([0, 1, 1, 2]))
            if layer == "custom_vjp with loops":  # JAX cannot differentiate its backward rule.
                wrappers = [name for name in wrappers if name not in SECOND_ORDER]
            return [layer, *wrappers]

        return cls([names() for _ in range(3)], [x for x in FEATURES if random.random() < 0.5])

    def init(self, rng):
        """The weights and the model state."""
        shapes = {"table": (VOCABULARY, WIDTH), "blocks": [block(x)[0] for x in self.blocks]}
        if "tied table" not in self.features:
            shapes["head"] = (WIDTH, VOCABULARY)
        params = jax.tree.map(
            lambda shape: np.asarray(rng.normal(0, 0.4, shape), np.float32),
            shapes,
            is_leaf=lambda x: isinstance(x, tuple),
        )
        return params, np.zeros(WIDTH, np.float32)

    def loss(self, params, batch, model_state):
        x = params["table"][batch["tokens"][:, :-1]].astype(jnp.float32)
        for names, w in zip(self.blocks, params["blocks"], strict=True):
            x = block(names)[1](w, x)
        if "running statistics" in self.features:
            model_state, x = 0.5 * model_state + x.mean((0, 1)), standardised(x)
        logits = x @ params.get("head", params["table"].T)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["tokens"][:, 1:])
        weight = batch["mask"].sum() if "token counts" in self.features else None
        value = losses.mean() if weight is None else jnp.sum(losses * batch["mask"]) / weight
        if "negatives" in self.features:
            value -= jnp.diag(jax.nn.log_softmax(x[:, 0] @ x[:, -1].T / WIDTH)).mean()
        if "penalty" in self.features:
            value += sum(jnp.sqrt(1 + jnp.sum(w**2)) for w in jax.tree.leaves(params)[::2]) / 8
        return js.Loss(value, weight=weight, model_state=model_state)
