import jax
import numpy as np

import jaxopt_suite as js
from tests.support import assert_equal


def gradients(params, count):
    rng = np.random.default_rng(0)
    draw = lambda x: rng.normal(size=np.shape(x)).astype(np.float32)  # noqa: E731
    return [jax.tree.map(draw, params) for _ in range(count)]


def trajectory(opt, params, grads, method, state=None):
    """The weights after each gradient, by `update` or by `apply`, and the last state."""
    state, weights = opt.init(params) if state is None else state, []
    for grad in grads:
        if method == "apply":
            params, state = opt.apply(grad, state, params)
        else:
            updates, state = opt.update(grad, state, params)
            params = js.apply_updates(params, updates)
        weights.append(params)
    return weights, state


def assert_resumes(opt, params, grads, folder):
    """A run that is saved after four steps and restored ends with the same bits."""
    whole, last = trajectory(opt, params, grads, "apply")
    first, state = trajectory(opt, params, grads[:4], "apply")
    js.checkpoint.save(folder, {"params": first[-1], "state": state}, step=4, opt=opt)
    back = js.checkpoint.restore(folder, {"params": params, "state": opt.init(params)}, opt=opt)
    rest, state = trajectory(opt, back["params"], grads[4:], "apply", back["state"])
    assert_equal((rest[-1], state), (whole[-1], last))
