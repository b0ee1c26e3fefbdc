"""Every kind of loader, with every way of stopping a run and going on."""

import contextlib
import itertools
import signal

import jax
import numpy as np
import pytest

import jaxopt_suite as js
from tests.fit_support import CrashError, On
from tests.sampling import covering

EXAMPLES, SIZE, BATCHES, STEPS = 24, 6, 4, 12  # Three passes.
IDS = np.arange(EXAMPLES, dtype=np.int32)


def noting(w, batch, model_state):
    """The model state lists the batches that have reached it."""
    return js.Loss(w, model_state=jax.numpy.roll(model_state, -1, 0).at[-1].set(batch))


TRAINER = js.Trainer(noting, js.sgd(0.0))


def fresh():
    return TRAINER.init(0.0, model_state=np.zeros((STEPS, SIZE), np.int32))


def a_pass(seed):
    return [*np.random.RandomState(seed).permutation(IDS).reshape(BATCHES, SIZE)]


def three_passes():
    return [batch for seed in range(3) for batch in a_pass(seed)]


class Source:
    """A loader that fails once, after `fails_after` batches."""

    fails_after = -1

    def checked(self, batch):
        self.fails_after -= 1
        if self.fails_after == -1:
            raise OSError("the disk is gone")
        return batch


class Iterable(Source):
    def __iter__(self):
        return map(self.checked, a_pass(0))


class Indexed(Source):
    def __len__(self):
        return BATCHES

    def __getitem__(self, i):
        return self.checked(a_pass(0)[i])


class Reshuffling(Source):
    """It counts its own passes, as a loader with a seeded random generator does."""

    def __init__(self):
        self.seeds = itertools.count()

    def __len__(self):
        return BATCHES

    def __iter__(self):
        return map(self.checked, a_pass(next(self.seeds)))


class Unseeded(Reshuffling):
    seeds = itertools.count(100)

    def __init__(self):
        pass


class Endless(Source):
    """An iterator with Grain's interface."""

    place = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.place += 1
        return self.checked(a_pass((self.place - 1) // BATCHES)[(self.place - 1) % BATCHES])

    def get_state(self):
        return self.place

    def set_state(self, state):
        self.place = state


class GrainLike(Source):
    def __iter__(self):
        iterator = Endless()
        iterator.checked = self.checked
        return iterator


class WithStateDict(Source):
    """As torchdata's loader, with an unseeded shuffle that only its state can bring back."""

    seed = loaded = None

    def __iter__(self):
        (self.seed, self.place), self.loaded = self.loaded or (next(Unseeded.seeds), 0), None
        for self.place in range(self.place + 1, BATCHES + 1):  # noqa: B020
            yield self.checked(a_pass(self.seed)[self.place - 1])

    def state_dict(self):
        return {"at": (self.seed, self.place)}

    def load_state_dict(self, state):
        self.loaded = state["at"]


class Streamed(Source):
    """As Hugging Face's datasets, in which every pass starts from a state that was loaded."""

    start = 0

    def __iter__(self):
        for self.place in range(self.start + 1, BATCHES + 1):  # noqa: B020
            yield self.checked(a_pass(0)[self.place - 1])

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.start = state.get("place", 0)


LOADERS = {
    "js.batches": lambda source: js.batches(IDS, SIZE, seed=0),
    "list": lambda source: a_pass(0),
    "generator": lambda source: (source.checked(batch) for batch in three_passes()),
    "iterator": lambda source: map(source.checked, three_passes()),
    **{
        kind.__name__: lambda source, kind=kind: kind()
        for kind in (
            *(Iterable, Indexed, Reshuffling, Unseeded),
            *(Endless, GrainLike, WithStateDict, Streamed),
        )
    },
}
ITERATORS = ("generator", "iterator", "Endless")
RANDOM = ("Unseeded", "WithStateDict")
WITH_A_FOLDER = ("limit", "signal", "data error", "callback error", "crash")
SAVED_BY_HAND = ("saved", "saved and restored")


def fit(state, data, steps=STEPS, **options):
    return js.fit(TRAINER, state, data, steps=steps, log_every=1, progress=False, **options)[0]


@contextlib.contextmanager
def ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        signal.signal(signal.SIGINT, before)


def stopped(stop, step, data, source, folder, **options):
    """Train until `step`, and return the arguments with which a user would go on."""

    def at(step, act):
        return [On(log=lambda run, _: run.step == step and act(run))]

    saving = dict(checkpoint_dir=folder, checkpoint_every=step, **options)
    match stop:
        case "limit, no folder":
            return fit(fresh(), data, step, **options), {}
        case "run.stop, no folder":
            return fit(fresh(), data, callbacks=at(step, lambda run: run.stop()), **options), {}
        case "saved" | "saved and restored":
            js.checkpoint.save(folder, fit(fresh(), data, step, **options))
        case "limit":
            fit(fresh(), data, step, **saving)
        case "signal":
            with ctrl_c():
                send = at(step, lambda _: signal.raise_signal(signal.SIGINT))
                fit(fresh(), data, callbacks=send, **saving)
        case "callback error":
            with pytest.raises(ZeroDivisionError):
                fit(fresh(), data, callbacks=at(step, lambda _: 1 / 0), **saving)
        case "crash":
            with pytest.raises(CrashError):
                fit(fresh(), data, callbacks=at(step + 1, crash), **saving)
        case "data error":
            source.fails_after = step
            with pytest.raises(OSError, match="gone"):
                fit(fresh(), data, **saving)
    assert js.checkpoint.steps(folder) == [step]
    state = js.checkpoint.restore(folder, fresh()) if stop == "saved and restored" else fresh()
    return state, {"checkpoint_dir": folder, "checkpoint_every": STEPS}


def crash(run):
    raise CrashError


def cannot_be_known(kind, stop, step, is_same, steps_per_epoch):
    """The cases in which `fit` may stop with an error. In all others it must go on."""
    if kind in ITERATORS:
        has_lost_batches = is_same and stop in ("crash", "data error") and kind != "Endless"
        may_have_been_read = not is_same and stop == "saved and restored" and kind != "generator"
        return has_lost_batches or may_have_been_read
    if step % BATCHES == 0:  # Unless a loader has a length, only another read shows its end.
        return kind == "WithStateDict" and steps_per_epoch and "no folder" in stop
    if kind == "Reshuffling":
        return is_same or stop in SAVED_BY_HAND
    return kind == "Unseeded" or (kind == "WithStateDict" and stop not in WITH_A_FOLDER)


@pytest.mark.halved
@covering(
    kind=list(LOADERS),
    stop=[*WITH_A_FOLDER, *SAVED_BY_HAND, "limit, no folder", "run.stop, no folder"],
    step=[2, 4, 5, 8],
    is_same=[False, True],
    steps_per_call=[1, 3],
    steps_per_epoch=[None, 3],
    valid=lambda kind, stop: stop != "data error" or kind not in ("js.batches", "list"),
)
def test_each_example_is_trained_on_once_in_a_pass_or_the_run_stops(
    kind, stop, step, is_same, steps_per_call, steps_per_epoch, tmp_path
):
    options = dict(steps_per_call=steps_per_call, steps_per_epoch=steps_per_epoch)
    data = LOADERS[kind](source := Source())
    source = data if isinstance(data, Source) else source
    state, going_on = stopped(stop, step, data, source, tmp_path, **options)
    try:
        state = fit(state, data if is_same else LOADERS[kind](Source()), **going_on, **options)
    except ValueError as error:
        assert f"data_from_step={step}" in str(error)  # noqa: PT017
        assert cannot_be_known(kind, stop, step, is_same, steps_per_epoch)
        return
    passes = np.reshape(state.model_state, (-1, EXAMPLES))
    assert (np.sort(passes) == IDS).all()
    if kind in (*ITERATORS, "GrainLike") or (kind == "Reshuffling" and not is_same):
        assert (passes.ravel() == np.ravel(three_passes())).all()
