"""Random sparse gradients, and what they mean in NumPy."""

import jax
import numpy as np

import jaxopt_suite as js

SHAPE = (11, 4)
TOUCHED = 3
PADDING = [-1, SHAPE[0], 2**31 - 1]


def random_table(rng, shape=SHAPE):
    return rng.standard_normal(shape, np.float32)


def random_rows(rng, touched=None, shape=SHAPE):
    """Shuffled entries for `TOUCHED` rows, with repeats, and with padding that holds NaN."""
    touched = rng.choice(shape[0], TOUCHED, replace=False) if touched is None else touched
    indices = rng.permutation([*touched, *rng.choice(touched, 7 - len(touched)), *PADDING])
    values = random_table(rng, (len(indices), *shape[1:]))
    values[np.isin(indices, PADDING)] = np.nan
    return js.SparseRows(indices.astype(np.int32), values, shape)


def summed(rows):
    """The dense gradient."""
    table = np.zeros(rows.shape, rows.dtype)
    for index, value in zip(np.asarray(rows.indices), np.asarray(rows.values), strict=True):
        if 0 <= index < len(table):
            table[index] += value
    return table


def touched_by(*gradients):
    indices = np.concatenate([rows.indices for rows in gradients])
    return np.unique(indices[(indices >= 0) & (indices < gradients[0].shape[0])])


def lazy_step(opt, grad, touched, state, table):
    """A dense step of `opt` on a table made of the touched rows alone, put back by NumPy."""

    def take(x):
        return np.asarray(x)[touched] if x.shape == table.shape else x

    def put(whole, part):
        if whole.shape != table.shape:
            return part
        whole = np.array(whole)
        whole[touched] = part
        return whole

    return jax.tree.map(put, (table, state), opt.apply(*jax.tree.map(take, (grad, state, table))))
