"""Several steps in one dispatch give what one at a time gives."""

import itertools
import signal
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_suite as js
from jaxopt_suite.loop import recorder
from jaxopt_suite.step import stacks
from tests.compiler import FULL
from tests.fit_support import (
    ARRAYS,
    DATA,
    POISON,
    TRAINER,
    WHOLE,
    CrashError,
    On,
    bits,
    by_hand,
    calls_of,
    crash_at,
    fit,
    fresh,
    logged,
    loss_fn,
    uninterrupted,
)
from tests.sampling import rotating
from tests.support import compilations

LONG = js.batches(ARRAYS, 2, seed=0)
MANY = WHOLE * 30


@pytest.fixture
def clock(monkeypatch):
    """The loop's time, which stands nearly still unless a test adds to its `seconds`."""
    clock, ticks = SimpleNamespace(seconds=0.0), itertools.count()
    timer = SimpleNamespace(perf_counter=lambda: clock.seconds + 1e-6 * next(ticks))
    monkeypatch.setattr(recorder, "time", timer)
    return clock


def everything(folder, n, events=(), **arguments):
    """All that a run shows of itself."""
    heard = []

    def hear(event):
        def handler(run, *rows):
            heard.append((event, run.step, run.epoch, bits(run.state), repr((rows, run.history))))
            run.state = js.set_hyperparams(run.state, learning_rate=0.1 / (1 + run.step))

        return handler

    folder = folder / str(n)
    saving = {"checkpoint_dir": folder, "log_dir": folder / "logs", "keep": None}
    callbacks = [On(**{event: hear(event) for event in events})] if events else []
    state, history = fit(steps_per_call=n, callbacks=callbacks, **saving, **arguments)
    saved = {
        step: (
            bits(js.checkpoint.restore(folder, state, step=step)),
            repr(js.checkpoint.metadata(folder, step=step)["history"]),
        )
        for step in js.checkpoint.steps(folder)
    }
    logs = {tag: repr(x) for tag, x in logged(folder / "logs").items() if "second" not in tag}
    return bits(state), repr(history), heard, saved, logs


@pytest.mark.halved
@pytest.mark.parametrize(
    "arguments",
    rotating(
        [
            dict(steps=17, log_every=3),  # Each epoch ends with a short batch.
            dict(epochs=2, eval_data=WHOLE, events=("start", "epoch_start", "epoch_end", "end")),
            dict(
                data=LONG, steps=30, log_every=3, eval_data=WHOLE, eval_every=7, checkpoint_every=9
            ),
            dict(data=LONG, steps=23, log_every=5, eval_data=WHOLE, events=("log", "eval")),
            dict(data=WHOLE, epochs=3, steps_per_epoch=7, log_every=1),
            dict(data=[*WHOLE, POISON, POISON, *WHOLE], log_every=2, checkpoint_every=6),
            dict(data=jax.tree.map(jnp.asarray, WHOLE), epochs=2, log_every=4),
        ],
        4,
    ),
)
def test_all_falls_on_the_same_steps_with_the_same_values(tmp_path, arguments):
    assert everything(tmp_path, 4, **arguments) == everything(tmp_path, 1, **arguments)


@pytest.mark.cpu
@pytest.mark.parametrize("shard", rotating([None, "parameters"], 1))
def test_on_a_mesh(tmp_path, shard):
    trainer = js.Trainer(loss_fn, js.adam(0.05), mesh=js.parallel.data_mesh(), shard=shard)
    arguments = dict(trainer=trainer, steps=9, log_every=4)
    assert everything(tmp_path, 3, **arguments) == everything(tmp_path, 1, **arguments)


def test_calls_are_as_long_as_they_can_be_and_short_ones_do_not_compile(monkeypatch):
    lengths = calls_of(TRAINER, monkeypatch)
    fit(LONG, steps=8, steps_per_call=8, eval_data=WHOLE)
    with compilations() as seen:
        fit(LONG, steps=25, steps_per_call=8, eval_data=WHOLE, eval_every=13, log_every=3)
    assert lengths == [8, 8, 3, 2, 8, 1, 3]
    assert not seen


def test_a_run_resumes_with_another_number(tmp_path):
    def run(n, *callbacks):
        options = dict(eval_data=WHOLE, log_every=4, checkpoint_dir=tmp_path, checkpoint_every=3)
        return fit(DATA, steps=14, steps_per_call=n, callbacks=callbacks, **options)

    for n, step in ((4, 4), (1, 8)):
        with pytest.raises(CrashError):
            run(n, crash_at(step))
    state, history = run(50)
    assert (bits(state), history) == uninterrupted(14)


def test_it_takes_no_more_from_a_generator_than_it_trains_on():
    batches = (batch for batch in WHOLE * 3)
    fit(batches, steps=6, steps_per_call=4)
    assert len(list(batches)) == 9


def test_a_divergence_is_reported_at_its_own_step():
    with pytest.raises(FloatingPointError, match=r"up to step 8, were all non-finite.*'x'"):
        fit([*WHOLE, *[POISON] * 9], steps_per_call=6, max_nonfinite=3)


def test_a_subclasss_own_step_is_never_bypassed():
    class Counting(js.Trainer):
        calls = 0

        def step(self, state, batch):
            type(self).calls += 1
            return super().step(state, batch)

    trainer = Counting(loss_fn, TRAINER.optimizer)
    assert bits(fit(MANY, trainer)[0]) == bits(fit(MANY)[0])
    assert Counting.calls == len(MANY)
    with pytest.raises(ValueError, match="bypass this trainer's own step"):
        js.fit(trainer, fresh(trainer), WHOLE, steps_per_call=2)


@pytest.mark.parametrize(
    "arguments",
    rotating(
        [
            dict(data=MANY, epochs=2, eval_data=WHOLE, eval_every=70, checkpoint_every=110),
            dict(data=[*MANY, POISON, *DATA, *WHOLE], log_every=25, events=("log", "epoch_end")),
        ],
        1,
    ),
)
def test_by_default_short_steps_share_calls(arguments, tmp_path, monkeypatch, clock):
    lengths = calls_of(TRAINER, monkeypatch)
    assert everything(tmp_path, None, **arguments) == everything(tmp_path, 1, **arguments)
    assert sum(lengths) / len(lengths) > 8


def test_by_default_an_iterator_is_not_overread(monkeypatch, clock):
    lengths = calls_of(TRAINER, monkeypatch)
    fit(data := iter(MANY), steps=120)
    assert (max(lengths) > 8, sum(lengths), len([*data])) == (True, 120, 30)


@pytest.mark.halved
@pytest.mark.parametrize("on_mesh", [False, pytest.param(True, marks=pytest.mark.cpu)])
def test_by_default_a_step_is_traced_and_compiled_once(on_mesh, monkeypatch):
    def loss(w, batch):
        traces.append(w)
        return w * batch["y"].mean()

    trainer = js.Trainer(loss, js.sgd(0.01), mesh=js.parallel.data_mesh() if on_mesh else None)
    lengths, traces, state = calls_of(trainer, monkeypatch), [], trainer.init(0.0)
    with compilations() as seen:
        state, _ = js.fit(trainer, state, MANY, progress=False)
    assert (sum(lengths), len(seen)) == (len(MANY), 1)
    traced = len(traces)
    trainer.step(state, WHOLE[0])
    assert len(traces) == traced == 1


def test_by_default_slow_steps_or_loaders_get_a_call_each(monkeypatch, clock):
    def slow():
        for batch in MANY:
            clock.seconds += 0.02
            yield batch

    lengths = calls_of(TRAINER, monkeypatch)
    fit(slow())
    assert lengths == [1] * len(MANY)


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_by_default_no_batch_is_lost_to_an_error_or_a_signal(error, tmp_path, clock):
    def failing():
        yield from MANY[:77]
        if error is KeyboardInterrupt:
            signal.raise_signal(signal.SIGINT)
        raise OSError

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(error):
            fit(failing(), checkpoint_dir=tmp_path)
    finally:
        signal.signal(signal.SIGINT, before)
    assert js.checkpoint.steps(tmp_path) == [77]
    assert bits(fit(iter(MANY), checkpoint_dir=tmp_path)[0]) == bits(by_hand(MANY)[0])


@pytest.mark.halved
@pytest.mark.parametrize(
    ("weights", "batch", "steps", "work"),
    [
        (1, 1, 100, abs),
        (2**20, 1, 101, abs),
        (1, 2**16, 101, abs),
        (1, 300, 101, lambda x: jnp.outer(x, x) @ jnp.outer(x, x)),
        (1, 300, 101, lambda x: jax.lax.map(lambda _: jnp.outer(x, x).sum(), x)),
        (1, 3, 101, lambda x: jnp.convolve(x, x)),
    ],
    ids=["a short run", "a large state", "large batches", "a product", "a scan", "a convolution"],
)
def test_by_default_some_runs_take_single_steps(weights, batch, steps, work, monkeypatch):
    def loss(w, x):
        traces.append(work(x))
        return w[0] * x[0]

    trainer, traces, data = js.Trainer(loss, js.sgd(0.1)), [], [np.ones(batch, "f")]
    lengths = calls_of(trainer, monkeypatch)
    state, _ = trainer.step(trainer.init(np.ones(weights, "f")), data[0])
    traces.clear()
    with compilations() as seen:
        state, _ = js.fit(trainer, state, data, steps=steps, progress=False)
    assert (lengths, traces, seen, state.batches_seen) == ([], [], [], steps)


def test_steps_is_step_repeated():
    state, metrics = TRAINER.steps(fresh(), WHOLE[:3], capacity=4)
    expected, each = by_hand(WHOLE[:3])
    assert bits(state) == bits(expected)
    assert metrics["loss"].tolist() == [*(x["loss"] for x in each), 0]
    with pytest.raises(ValueError, match=r"capacity must be.*at least 5"):
        TRAINER.steps(state, WHOLE, capacity=4)


def test_a_stack_is_padded_with_zeros_and_not_with_whatever_memory_held(monkeypatch):
    monkeypatch.setattr(stacks, "aligned_empty", lambda shape, dtype: np.full(shape, 1e300, dtype))
    assert stacks.Stack.of([np.ones(1)], 3).batches.tolist() == [[1], [0], [0]]


def test_work_on_frozen_weights_is_not_moved_out_of_the_loop_where_it_would_round_otherwise():
    rng = np.random.default_rng(0)
    w, base, scale, *batches = rng.normal(0, 0.3, (7, 32, 32)).astype(np.float32)

    def loss(params, x):
        return jnp.mean(jnp.tanh(x @ (params["base"] * params["scale"] + params["w"])) ** 2)

    trainer = js.Trainer(loss, js.freeze(js.adam(0.01), "base|scale"))
    looped = single = trainer.init({"w": w, "base": base, "scale": scale[0]})
    looped, _ = jax.jit(trainer.steps, compiler_options=FULL)(looped, batches)
    step = jax.jit(trainer.step, compiler_options=FULL)
    for batch in batches:
        single, _ = step(single, batch)
    assert bits(looped) == bits(single)


def plain_loss(w, x):
    return w * x.sum()


def with_a_large_metric(w, x):
    return js.Loss(w * x.sum(), sums={"confusion": jnp.ones((200, 200))})


def with_a_callback(w, x):
    jax.debug.callback(lambda _: None, w)
    return w * x.sum()


@pytest.mark.parametrize(
    ("loss", "data"),
    [
        (with_a_large_metric, lambda: [np.ones(1)] * 101),
        (with_a_callback, lambda: itertools.repeat(np.ones(1))),
        (plain_loss, lambda: [np.ones(1)] * 2),
    ],
    ids=["large metrics", "a loader that may hear from the step", "short epochs"],
)
def test_by_default_these_take_single_steps_too(loss, data, monkeypatch, clock):
    lengths = calls_of(trainer := js.Trainer(loss, js.sgd(0.1)), monkeypatch)
    state, _ = js.fit(trainer, trainer.init(0.0), data(), steps=101, progress=False)
    assert (lengths, state.batches_seen) == ([], 101)


def test_by_default_batching_ends_when_the_shapes_keep_changing(monkeypatch, clock):
    lengths = calls_of(trainer := js.Trainer(plain_loss, js.sgd(1.0)), monkeypatch)
    state, _ = js.fit(trainer, trainer.init(0.0), [np.ones(1), np.ones(2)] * 60, progress=False)
    assert 0 < len(lengths) < 20
    assert state.params == -180
