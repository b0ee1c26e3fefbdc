"""Loaders that reuse their buffers, and loaders whose order a resumed run must find again."""

import collections
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_suite as js
from tests.fit_support import ARRAYS, TRAINER, WHOLE, On, bits, by_hand, fit, fresh
from tests.support import assert_close


def aligned(size):
    """A buffer that XLA:CPU would use in place."""
    raw = np.zeros(4 * size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][: 4 * size].view(np.float32)


def refilled(buffer, values):
    for value in values:
        buffer[:] = value
        yield buffer


def slow_mean(w, x):
    """It reads the batch late, and is slow enough for the host to run ahead."""
    busy = jax.lax.fori_loop(0, 20, lambda _, a: jnp.tanh(a @ a), jnp.full((64, 64), x[0]))
    return 0 * w + jnp.where(busy[0, 0] > 2, 0, x).mean()


@pytest.fixture(params=[None, pytest.param(4, marks=pytest.mark.cpu)])
def trainer(request):
    return js.Trainer(slow_mean, js.sgd(0.0), mesh=request.param and js.parallel.data_mesh())


@pytest.mark.halved
def test_each_step_of_fit_sees_its_own_batch(trainer):
    buffer = aligned(4096)

    class SameBuffer:
        def __iter__(self):
            return refilled(buffer, [100, 200])

    data, options = refilled(buffer, range(30)), dict(eval_data=SameBuffer(), eval_every=7)
    _, history = js.fit(trainer, trainer.init(0.0), data, log_every=1, progress=False, **options)
    assert history["train"]["loss"] == [*range(30)]
    assert set(history["eval"]["loss"]) == {150}


def test_a_batch_may_change_as_soon_as_it_is_handed_over(trainer):
    buffer, state, losses = aligned(4096), trainer.init(0.0), []
    placed = [*map(trainer.place, refilled(buffer, range(10)))]
    for batches in (placed, refilled(buffer, range(10))):
        for batch in batches:
            state, metrics = trainer.step(state, batch)
            losses.append(metrics["loss"])
    assert_close(losses, [*range(10)] * 2)


@pytest.mark.cpu
def test_the_parallel_helpers_copy_too():
    mesh = js.parallel.data_mesh()
    for put in (js.parallel.shard_batch, js.parallel.replicate):
        kept = [put(x, mesh) for x in refilled(aligned(4096), range(3))]
        assert [x.mean() for x in kept] == [0, 1, 2]


class Loader:
    """It shuffles by its epoch, which it may count by itself."""

    def __init__(self, counts=False):
        self.epoch, self.counts = 0, counts

    def __len__(self):
        return 5

    def __iter__(self):
        order = np.roll(np.arange(5), self.epoch)
        self.epoch += self.counts
        return (WHOLE[i] for i in order)


def with_sampler(events=("start", "epoch_start")):
    loader = Loader()
    seed = dict.fromkeys(events, lambda run: setattr(loader, "epoch", run.epoch))
    return dict(data=loader, callbacks=[On(**seed)])


@pytest.mark.parametrize("stop", [5, 7])
def test_a_sampler_that_a_callback_seeds_is_followed(stop, tmp_path):
    expected = bits(fit(**with_sampler(), steps=12)[0])
    state, _ = fit(**with_sampler(), steps=stop, checkpoint_dir=tmp_path)
    assert bits(fit(**with_sampler(), steps=12, checkpoint_dir=tmp_path)[0]) == expected
    assert bits(js.fit(TRAINER, state, **with_sampler(), steps=12, progress=False)[0]) == expected


def test_a_sampler_that_is_not_seeded_on_resuming_stops_the_run(tmp_path):
    fit(**with_sampler(["epoch_start"]), steps=7, checkpoint_dir=tmp_path)
    with pytest.raises(ValueError, match="gives other batches"):
        fit(**with_sampler(["epoch_start"]), steps=9, checkpoint_dir=tmp_path)


def test_a_loader_that_kept_its_own_count_is_left_alone(tmp_path):
    fit(loader := Loader(counts=True), steps=5, checkpoint_dir=tmp_path)
    resumed, _ = fit(loader, steps=10, checkpoint_dir=tmp_path)
    assert bits(resumed) == bits(fit(Loader(counts=True), steps=10)[0])


@pytest.mark.parametrize("steps_per_epoch", [None, 3])
def test_going_on_from_a_state_opens_each_pass_once(steps_per_epoch):
    options = dict(callbacks=[On(epoch_start=lambda _: None)], steps_per_epoch=steps_per_epoch)
    state, _ = fit(Loader(counts=True), steps=7, **options)
    state, history = js.fit(
        TRAINER, state, Loader(counts=True), steps=12, progress=False, **options
    )
    expected, whole = fit(Loader(counts=True), steps=12, **options)
    assert (bits(state), history["train"]["epoch"][-1]) == (
        bits(expected),
        whole["train"]["epoch"][-1],
    )


def test_a_gradient_may_change_as_soon_as_it_is_handed_over():
    opt, w = js.sgd(1.0), jnp.zeros(2**18)
    state, total = opt.init(w), w
    for grad in refilled(aligned(2**18), range(30)):
        w, state = opt.apply(grad, state, w)
        total = js.apply_updates(total, grad)
    assert set(np.unique(w)) == set(np.unique(-total)) == {-435}


def test_two_metrics_cannot_share_a_column():
    def loss(w, x):
        return js.Loss(w, metrics={"a/b": 8, "a": {"b": 9}})

    trainer = js.Trainer(loss, js.sgd(0.0))
    with pytest.raises(ValueError, match="two metrics would share the column 'a/b'"):
        js.fit(trainer, trainer.init(0.0), [np.ones(1)], progress=False)


class Stateful(Loader):
    """As torchdata's loader: a state that was loaded takes effect in the next `iter`."""

    def __init__(self, extra=None):
        self.reads, self.extra, self.place, self.loaded = 0, extra, (-1, 0), None

    def __iter__(self):
        self.place, self.loaded = self.loaded or (self.place[0] + 1, 0), None
        epoch, start = self.place
        for i in range(start, 5):
            self.reads, self.place = self.reads + 1, (epoch, i + 1)
            yield WHOLE[(i + epoch) % 5]

    def state_dict(self):
        return {"place": self.place, "extra": self.extra}

    def load_state_dict(self, state):
        self.loaded = state["place"]


@pytest.mark.parametrize("stop", [7, 10], ids=["within a pass", "at its end"])
def test_a_loader_with_a_state_dict_is_positioned_by_it(stop, tmp_path):
    fit(Stateful(), steps=stop, checkpoint_dir=tmp_path)
    state, history = fit(loader := Stateful(), steps=15, checkpoint_dir=tmp_path)
    expected, whole = fit(Stateful(), steps=15)
    assert (bits(state), history, loader.reads) == (bits(expected), whole, 1 + 15 - stop)


def test_a_state_dict_that_cannot_be_stored_leaves_the_loader_to_be_read_again(tmp_path):
    fit(Stateful(object()), steps=3, checkpoint_dir=tmp_path)
    state, _ = fit(loader := Stateful(object()), steps=5, checkpoint_dir=tmp_path)
    assert (bits(state), loader.reads) == (bits(by_hand(WHOLE)[0]), 5)


@pytest.mark.halved
@pytest.mark.parametrize("stop", [1, 2])
@pytest.mark.parametrize("is_implemented", [True, False])
def test_a_state_dict_without_a_position_is_not_used(is_implemented, stop, tmp_path):
    class EpochOnly(list):
        def state_dict(self):
            if not is_implemented:
                raise NotImplementedError
            return {"epoch": 0}

        def load_state_dict(self, state):
            pass

    fit(EpochOnly(WHOLE), steps=stop, checkpoint_dir=tmp_path)
    assert bits(fit(EpochOnly(WHOLE), checkpoint_dir=tmp_path)[0]) == bits(fit(WHOLE)[0])


def test_batches_of_another_frameworks_tensors_resume(tmp_path):
    class Tensor:
        dtype = object()

        def __init__(self, array):
            self.array = array

        def __array__(self, dtype=None, copy=None):
            return self.array

    data = jax.tree.map(Tensor, WHOLE)
    fit(data, steps=2, checkpoint_dir=tmp_path)
    assert bits(fit(data, checkpoint_dir=tmp_path)[0]) == bits(fit(WHOLE)[0])


@pytest.mark.parametrize("mapping", [collections.UserDict, types.MappingProxyType])
def test_any_mapping_is_a_batch(mapping, tmp_path):
    data, (expected, _) = [*map(mapping, WHOLE)], by_hand(WHOLE)
    fit(data, steps=2, checkpoint_dir=tmp_path)
    assert bits(fit(data, steps=5, checkpoint_dir=tmp_path)[0]) == bits(expected)
    assert bits(by_hand(data)[0]) == bits(expected)
    assert bits(fit(js.batches(mapping(ARRAYS), 4), steps=5)[0]) == bits(expected)
    assert TRAINER.evaluate(expected, data) == TRAINER.evaluate(expected, WHOLE)
    assert (TRAINER.predict(fresh(), data, labels) == ARRAYS["y"][:20]).all()


def labels(params, batch):
    return batch["y"]


def test_any_mapping_can_be_placed():
    batch, mesh = collections.UserDict(WHOLE[0]), js.parallel.data_mesh()
    assert_close(TRAINER.place(batch), WHOLE[0])
    assert_close(js.parallel.shard_batch(batch, mesh), WHOLE[0])
