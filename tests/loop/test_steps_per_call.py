"""Several steps in one dispatch give what one at a time gives."""

import jax
import jax.numpy as jnp
import pytest

import jaxopt_suite as js
from tests.fit_support import (
    ARRAYS,
    DATA,
    POISON,
    TRAINER,
    WHOLE,
    CrashError,
    On,
    bits,
    crash_at,
    fit,
    fresh,
    logged,
    loss_fn,
    uninterrupted,
)
from tests.support import compilations

LONG = js.batches(ARRAYS, 2, seed=0)


def calls_of(trainer, monkeypatch):
    """A list that gains the number of batches in each call of `trainer.steps`."""
    lengths, steps = [], trainer.steps

    def counting(state, batches, **options):
        lengths.append(len(batches))
        return steps(state, batches, **options)

    monkeypatch.setattr(trainer, "steps", counting)
    return lengths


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


@pytest.mark.parametrize(
    "arguments",
    [
        dict(steps=17, log_every=3),  # Each epoch ends with a short batch.
        dict(epochs=2, eval_data=WHOLE, events=("start", "epoch_start", "epoch_end", "end")),
        dict(data=LONG, steps=30, log_every=3, eval_data=WHOLE, eval_every=7, checkpoint_every=9),
        dict(data=LONG, steps=23, log_every=5, eval_data=WHOLE, events=("log", "eval")),
        dict(data=WHOLE, epochs=3, steps_per_epoch=7, log_every=1),
        dict(data=[*WHOLE, POISON, POISON, *WHOLE], log_every=2, checkpoint_every=6),
        dict(data=jax.tree.map(jnp.asarray, WHOLE), epochs=2, log_every=4),
    ],
)
def test_all_falls_on_the_same_steps_with_the_same_values(tmp_path, arguments):
    assert everything(tmp_path, 4, **arguments) == everything(tmp_path, 1, **arguments)


@pytest.mark.cpu
@pytest.mark.parametrize("shard", [None, "parameters"])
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
    assert bits(fit(WHOLE, trainer)[0]) == bits(fit(WHOLE)[0])
    assert Counting.calls == 5
    with pytest.raises(ValueError, match="bypass this trainer's own step"):
        js.fit(trainer, fresh(trainer), WHOLE, steps_per_call=2)
