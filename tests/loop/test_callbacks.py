"""Callbacks: their events and memory, and the built-in ones."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_suite as js
from tests.fit_support import ONE, TRAINER, WHOLE, On, bits, by_hand, count, fit, fresh, loss_fn
from tests.support import compilations


def test_callbacks_hear_each_event_in_order():
    heard = []

    def hear(event):
        return lambda run, *rows: heard.append((event, run.epoch, int(run.state.batches_seen)))

    events = ("start", "epoch_start", "log", "eval", "epoch_end", "end")
    fit(
        WHOLE, steps=6, log_every=3, eval_data=WHOLE, callbacks=[On(**{e: hear(e) for e in events})]
    )
    assert heard == [
        ("start", 0, 0), ("epoch_start", 1, 0), ("log", 1, 3), ("log", 1, 5), ("eval", 1, 5),
        ("epoch_end", 1, 5), ("epoch_start", 2, 5), ("log", 2, 6), ("eval", 2, 6), ("end", 2, 6),
    ]  # fmt: skip


def test_at_the_end_of_an_epoch_the_history_is_up_to_date():
    seen = []
    look = On(epoch_end=lambda run: seen.append(run.history["train"]["step"][-1:]))
    fit(WHOLE, epochs=2, callbacks=[look])
    assert seen == [[5], [10]]


def test_a_callback_replaces_the_state_or_stops():
    def halt(run, row):
        run.state = js.set_hyperparams(run.state, learning_rate=0.0)

    state, history = fit(WHOLE, steps=8, log_every=2, callbacks=[On(log=halt)])
    assert bits(state.params) == bits(by_hand(WHOLE[:2])[0].params)
    assert history["train"]["learning_rate"][1:] == [0, 0, 0, 0]
    stop = On(epoch_start=lambda run: run.stop() if run.epoch == 2 else None)
    assert fit(WHOLE, epochs=9, callbacks=[stop])[0].batches_seen == 5
    with pytest.raises(TypeError, match=r"assign it to run\.state"):
        fit(callbacks=[On(start=lambda run: run.state)])


@pytest.mark.parametrize(
    ("first", "later", "message"),
    [
        ({}, {"best": 1.0}, "'best' in run.memory was absent after init and is now a number"),
        ({"seen": []}, {"seen": [1]}, "'seen/0' in run.memory was absent"),
        ({"w": None}, {"w": np.ones(2)}, "'w' in run.memory was absent"),
        ({"n": 0}, {}, "was a number after init and is now absent"),
        ({"n": 0}, {"n": np.ones(2)}, r"is now float64\[2\]"),
        ({"n": np.float32(0)}, {"n": 0.1}, r"was float32\[\] after init and is now a number"),
        ({"n": 0}, {"n": "text"}, "in run.memory, the leaf 'n' is a str"),
        (None, {}, "init: the memory must be a dict"),
    ],
)
def test_memory_that_could_not_be_restored_is_refused(first, later, message):
    callback = On(start=lambda run: setattr(run, "memory", later))
    callback.init = lambda state: first
    with pytest.raises((TypeError, ValueError), match=message):
        fit(callbacks=[callback])


def test_a_number_in_memory_may_become_any_scalar():
    callback = On(start=lambda run: run.memory.update(a=0.5, b=jnp.float32(1)))
    callback.init = lambda state: {"a": 0, "b": 0.0}
    assert fit(steps=1, callbacks=[callback])[0].batches_seen == 1


def test_a_misspelt_hook_is_refused():
    class Misspelt(js.callbacks.Callback):
        def on_train_end(self, run): ...

    with pytest.raises(TypeError, match=r"on_train_end would never be called.*on_end"):
        fit(callbacks=[Misspelt()])


def play(callback, losses, state):
    """The run after each of these evaluations."""
    run = js.callbacks.Run(TRAINER, state, 0, 0, {}, True, callback.init(state))
    callback.on_start(run)
    for loss in losses:
        callback.on_eval(run, {"loss": float(loss), "accuracy": -float(loss)})
        yield run


@pytest.mark.parametrize("monitor", ["loss", "accuracy"])
def test_early_stopping_counts_evaluations_without_enough_gain(monitor):
    callback = js.callbacks.EarlyStopping(monitor, patience=2, min_delta=0.5)
    runs = play(callback, [5, 6, 4, 3.75, np.nan], fresh())
    assert [run._stopping is not None for run in runs] == [False, False, False, False, True]


def test_early_stopping_ends_with_the_best_weights():
    far = [{**WHOLE[0], "y": WHOLE[0]["x"].sum(1)}]  # The first weights fit these exactly.
    stopper = js.callbacks.EarlyStopping(patience=2, restore_best=True)
    for epochs, steps in ((9, 15), (2, 10)):
        state, _ = fit(WHOLE, epochs=epochs, eval_data=far, callbacks=[stopper])
        assert state.batches_seen == steps
        assert bits(state.params) == bits(by_hand(WHOLE)[0].params)


def test_a_plateau_lowers_every_group_down_to_the_minimum():
    opt = js.partition({"a": ("w", js.sgd(1.0)), "b": (True, js.sgd(0.0625))})
    callback = js.callbacks.ReduceOnPlateau(patience=1, factor=0.5, minimum=0.125, cooldown=1)
    rates = [
        [float(js.hyperparams(run.state, group=g)["learning_rate"]) for g in "ab"]
        for run in play(callback, [3, 2, 2, 2, 2, 2, 2, 2, 2], fresh(js.Trainer(loss_fn, opt)))
    ]
    assert [a for a, _ in rates] == [1, 1, 0.5, 0.5, 0.25, 0.25, 0.125, 0.125, 0.125]
    assert {b for _, b in rates} == {0.0625}


def test_a_plateau_compiles_no_new_step():
    _ = 0 * fresh().batches_seen + 1  # What fit computes eagerly when a callback sets the state.
    plateau = js.callbacks.ReduceOnPlateau(patience=1, min_delta=99)
    fit(WHOLE, epochs=1, eval_data=WHOLE, callbacks=[plateau])
    with compilations() as events:
        _, history = fit(WHOLE, epochs=3, eval_data=WHOLE, callbacks=[plateau])
    assert history["train"]["learning_rate"] == pytest.approx([0.05, 0.05, 0.005])
    assert not events


def test_stock_callbacks_say_what_they_lack():
    stock = js.callbacks
    with pytest.raises(ValueError, match="give fit some eval_data"):
        fit(callbacks=[stock.EarlyStopping()])
    with pytest.raises(ValueError, match=r"no scalar metric 'val_loss'; it has \['error', 'loss'"):
        fit(WHOLE, eval_data=WHOLE, callbacks=[stock.EarlyStopping("val_loss")])
    with pytest.raises(ValueError, match="which way 'error' improves"):
        stock.EarlyStopping("error")
    with pytest.raises(ValueError, match="factor must be in"):
        stock.ReduceOnPlateau(factor=2)
    foreign = js.Trainer(loss_fn, optax.sgd(0.1))
    with pytest.raises(ValueError, match=r"cannot lower this rate.*An optax transformation"):
        fit(trainer=foreign, eval_data=WHOLE, callbacks=[stock.ReduceOnPlateau()])


def test_restore_best_returns_the_best_model_state_and_follows_mode():
    stopper = js.callbacks.EarlyStopping(mode="max", patience=2, restore_best=True)
    state, _ = count(epochs=9, eval_data=ONE, callbacks=[stopper])
    assert (state.batches_seen, state.params["a"], state.model_state) == (3, -1, 1)


def test_a_plateau_lowers_only_the_group_that_is_named():
    plateau = js.callbacks.ReduceOnPlateau(mode="max", patience=1, factor=0.5, group="b")
    state, _ = count(epochs=2, eval_data=ONE, callbacks=[plateau])
    assert [js.hyperparams(state, group=g)["learning_rate"] for g in "ab"] == [1, 0.5]


def test_memory_is_saved_under_the_callbacks_name_and_attributes_are_not(tmp_path):
    class First(js.callbacks.Callback):
        name, attribute = "tally", 0

        def init(self, state):
            return {"epochs": 0}

        def on_epoch_end(self, run):
            self.attribute += 1
            run.memory["epochs"] += 1
            self.seen = run.memory["epochs"], self.attribute

    class Renamed(First): ...

    count(epochs=1, checkpoint_dir=tmp_path, callbacks=[First()])
    count(epochs=2, checkpoint_dir=tmp_path, callbacks=[renamed := Renamed()])
    assert renamed.seen == (2, 1)


@pytest.mark.parametrize(("monitor", "reads"), [("loss", 4), ("x", 5)])
def test_eval_data_is_read_once_an_evaluation_and_to_check_a_metrics_name(monitor, reads):
    seen = []

    class Counted:
        def __iter__(self):
            return (seen.append(batch) or batch for batch in ONE * 2)

    count(
        epochs=2, eval_data=Counted(), callbacks=[js.callbacks.EarlyStopping(monitor, mode="max")]
    )
    assert len(seen) == reads
