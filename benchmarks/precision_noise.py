"""How far small state moves each element's step size from float32's, on the same gradients."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_suite as js

SHAPE = (64, 64)
WINDOW = 500


def step_sizes(opt: js.Optimizer, steps: int) -> np.ndarray:
    """Each element's root sum of squared updates over the last `WINDOW` steps."""
    scales = 10 ** np.random.default_rng(0).uniform(-2, 0, SHAPE).astype(np.float32)
    w = jnp.ones(SHAPE)

    def step(i: jax.Array, carry: tuple) -> tuple:
        state, squares = carry
        noise = jax.random.uniform(jax.random.key(i), SHAPE, minval=-1.5, maxval=2)
        update, state = opt.update(scales * noise, state, w)
        return state, jnp.where(i >= steps - WINDOW, squares + update**2, 0)

    return np.sqrt(jax.lax.fori_loop(0, steps, step, (opt.init(w), 0 * w))[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000)
    steps = parser.parse_args().steps
    for rule in (js.adam, js.amsgrad, js.adagrad, js.adadelta):
        reference, cells = step_sizes(rule(1e-3), steps), [f"`{rule.__name__}`"]
        for state_dtype in ("bfloat16", "int8"):
            ratios = step_sizes(rule(1e-3, state_dtype=state_dtype), steps) / reference
            low, high = np.percentile(ratios, [1, 99])
            cells.append(f"{ratios.mean():.2f} ({low:.2f} to {high:.2f})")
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
