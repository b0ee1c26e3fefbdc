"""Going on with data that is not, or may not be, what the run had."""

import dataclasses
import random
import sys
import zlib
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jaxopt_suite as js
from jaxopt_suite.loop.between_calls import Place
from jaxopt_suite.loop.data_stream import DataStream
from jaxopt_suite.loop.loaders import loader_for
from jaxopt_suite.loop.trail import fingerprint
from tests.fit_support import On

IDS = np.arange(10, dtype=np.int32)
PAIRS = [*IDS.reshape(5, 2)]


def trained(data, folder=None, **options):
    """The examples that one call of `fit` trains on."""

    def step(state, batch):
        seen.extend(jax.tree.leaves(batch)[0].tolist())
        return state, {}

    seen = []
    js.fit(step, 0.0, data, checkpoint_dir=folder, progress=False, **options)
    return seen


def order(seed, epoch):
    return np.random.RandomState([seed, epoch]).permutation(10).tolist()


class Again:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


class Positioned:
    def __init__(self, batches):
        self.batches, self.place = batches, 0

    def __iter__(self):
        return self

    def __next__(self):
        self.place += 1
        return self.batches[(self.place - 1) % 5]

    def get_state(self):
        return self.place

    def set_state(self, state):
        self.place = state


@pytest.mark.parametrize(
    ("size", "seed", "drop", "rest"),
    [(3, 0, False, 6), (5, 0, False, 6), (8, 0, False, 6), (2, 7, False, 6), (4, 0, True, 4)],
)
def test_js_batches_goes_on_from_the_same_example(size, seed, drop, rest, tmp_path):
    def changed():
        return js.batches(IDS, size, seed=seed, drop_remainder=drop)

    seen = trained(js.batches(IDS, 2, seed=0), tmp_path, steps=2)
    seen += trained(changed(), tmp_path, steps=3)
    seen += trained(changed(), tmp_path, epochs=2)
    assert seen == order(0, 0)[: 4 + rest] + order(seed, 1)[: 8 if drop else 10]


def summing(w, batch, model_state):
    return js.Loss(w, model_state=model_state.at[batch].add(1))


COUNTER = js.Trainer(summing, js.sgd(0.0))


def counted(state, data, **options):
    state = COUNTER.init(0.0, model_state=0 * IDS) if state is None else state
    return js.fit(COUNTER, state, data, progress=False, **options)[0]


def test_it_does_so_without_a_checkpoint_too():
    state = counted(None, js.batches(IDS, 2, seed=0), steps=3)
    assert counted(state, js.batches(IDS, 4, seed=1), epochs=1).model_state.tolist() == [1] * 10


def test_without_a_checkpoint_other_data_may_follow_a_whole_pass_only():
    state = counted(None, js.batches(IDS[:4], 2))
    state = counted(state, js.batches(IDS[4:], 2), epochs=2)
    state = counted(state, (pair for pair in PAIRS))
    assert state.model_state.tolist() == [2] * 10
    with pytest.raises(ValueError, match=r"other batches.*data_from_step=2"):
        counted(counted(None, PAIRS, steps=2), PAIRS[::-1], steps=5)


@pytest.mark.halved
@pytest.mark.parametrize(
    ("make", "step"),
    [
        *((lambda x: js.batches(np.ravel(x), 2), step) for step in (2, 5)),
        *((list, step) for step in (2, 5)),
        *((Again, step) for step in (2, 10)),
        (iter, 2),
        (Positioned, 2),
    ],
)
def test_other_data_stops_the_run_until_it_is_accepted(make, step, tmp_path):
    other = [pair + 10 for pair in PAIRS]
    trained(make(PAIRS), tmp_path, steps=step)
    with pytest.raises(ValueError, match=f"data_from_step={step}"):
        trained(make(other), tmp_path, steps=step + 1)
    assert js.checkpoint.steps(tmp_path)[-1] == step
    assert trained(make(other), tmp_path, steps=step + 2, data_from_step=step) == [10, 11, 12, 13]
    assert trained(make(PAIRS), tmp_path, steps=step) == []  # The script is run again.
    assert trained(make(other), tmp_path, steps=step + 3, data_from_step=step) == [14, 15]
    with pytest.raises(ValueError, match=f"is 1, but the run is at step {step + 3}"):
        trained(make(other), tmp_path, steps=99, data_from_step=1)


@pytest.mark.parametrize(
    ("before", "after", "finding"),
    [
        (js.batches(IDS, 2), js.batches(IDS[:8], 2), "had 10 examples, and has 8"),
        (PAIRS, PAIRS[:1], "2 batches into data that now ends after 1"),
    ],
)
def test_data_of_another_length_stops_the_run(before, after, finding, tmp_path):
    trained(before, tmp_path, steps=2)
    with pytest.raises(ValueError, match=finding):
        trained(after, tmp_path, steps=3)


@pytest.mark.parametrize("step", [1, 3])
def test_random_augmentation_is_not_other_data(step, tmp_path):
    def augmented(pairs):
        noise = np.random.default_rng().normal
        return [{"id": x, "mask": np.ones(2), "source": object(), "x": noise(x)} for x in pairs]

    trained(augmented(PAIRS), tmp_path, steps=step)
    with pytest.raises(ValueError, match="other batches"):
        trained(augmented(PAIRS[::-1]), tmp_path)
    assert trained(augmented(PAIRS), tmp_path) == IDS[2 * step :].tolist()


@pytest.mark.parametrize("make", [list, iter, Positioned])
def test_the_caller_vouches_for_batches_that_are_augmented_throughout(make, tmp_path):
    def augmented(noise):
        return make([pair + noise for pair in PAIRS])

    seen = trained(augmented(0.1), tmp_path, steps=2)
    with pytest.raises(ValueError, match="only its augmentation differs, pass data_from_step=0"):
        trained(augmented(0.2), tmp_path, steps=3)
    for steps in (3, 5):
        seen += trained(augmented(steps / 10), tmp_path, steps=steps, data_from_step=0)
    assert [*map(int, seen)] == IDS.tolist()


def test_random_data_starts_again_whenever_one_script_is_rerun(tmp_path):
    for attempt in (1, 2, 3):
        data = Again([pair + 10 * attempt for pair in PAIRS])
        seen = trained(data, tmp_path, steps=2 * attempt, data_from_step="current")
        assert seen == (IDS[:4] + 10 * attempt).tolist()


def test_a_large_leaf_is_known_by_a_sample_of_its_elements():
    padded = np.zeros((2, 256, 2048), np.int32)
    padded[1, :, 1:9] = 1
    assert fingerprint(padded[0]) != fingerprint(padded[1]) == fingerprint(padded[1].copy("F"))


@pytest.mark.parametrize("persistent", [False, True])
def test_a_pytorch_loader_loads_only_one_of_its_earlier_passes(persistent, tmp_path, monkeypatch):
    class Sampler(random.Random):
        def __iter__(self):
            return iter(self.sample(range(5), 5))

    @dataclasses.dataclass
    class DataLoader:
        dataset: object
        batch_sampler: Sampler
        generator: random.Random
        collate_fn: object = None
        num_workers: int = 0
        persistent_workers: bool = False
        has_workers: bool = False

        def __iter__(self):
            if not self.has_workers:
                self.generator.random()
            self.has_workers = self.persistent_workers
            return (self.dataset[i] for i in self.batch_sampler)

    class Dataset:
        def __getitem__(self, i):
            loaded.append(i)
            return PAIRS[i]

    def run(folder, steps):
        loaded.clear()
        data = DataLoader(Dataset(), sampler := Sampler(0), sampler, None, 2, persistent)
        return trained(data, folder, steps=steps, checkpoint_every=folder and 99)

    loaded = []
    monkeypatch.setitem(sys.modules, "torch.utils.data", SimpleNamespace(DataLoader=DataLoader))
    assert run(None, 29) == run(tmp_path, 27) + run(tmp_path, 29)
    assert len(loaded) == 2 * 5


def test_a_state_that_leaves_out_a_shuffles_buffer_gives_way_to_reading(tmp_path):
    class Buffered:
        start = 0

        def __iter__(self):
            for i in range(self.start, 5):
                self.place = min(i + 2, 5)
                yield PAIRS[i]

        def state_dict(self):
            return {"place": self.place}

        def load_state_dict(self, state):
            self.start = state.get("place", 0)

    seen = trained(Buffered(), tmp_path, steps=3) + trained(Buffered(), tmp_path, epochs=2)
    assert seen == IDS.tolist() * 2


def test_an_iterator_loses_no_batch_that_was_read_ahead():
    data, stop = iter(PAIRS), On(log=lambda run, _: run.stop())
    assert trained(data, log_every=2, callbacks=[stop]) + trained(data) == IDS.tolist()


@pytest.mark.parametrize("make", [iter, lambda x: (batch for batch in x)])
def test_after_a_loop_of_ones_own_the_caller_says_where_an_iterator_stands(make):
    data, state = make(PAIRS), COUNTER.init(0.0, model_state=0 * IDS)
    for _ in range(2):
        state, _ = COUNTER.step(state, next(data))
    with pytest.raises(ValueError, match=r"read outside fit.*data_from_step=0.*data_from_step=2"):
        counted(state, data)
    copy = jax.tree.map(np.array, state)
    assert counted(state, data, data_from_step=2).model_state.tolist() == [1] * 10
    assert counted(copy, make(PAIRS), data_from_step=0).model_state.tolist() == [1] * 10


def rest_after_two(data, origin=None, checksums=None, **saved):
    position = {"epoch": 0, "in_epoch": 2, "lap": 0, "in_lap": 2, "batches": None} | saved
    stream = DataStream(loader_for(data), None, lambda read: read(), resumable=True, origin=origin)
    stream.go_to(Place(2, position, None, checksums))
    stream.catch_up()
    return np.concatenate(stream.upcoming(9)).tolist()


def test_only_js_batches_knows_its_place_among_another_number_of_processes():
    settings = {"examples": 10, "batch_size": 2, "seed": None}
    assert rest_after_two(js.batches(IDS, 3), processes=4, batches=settings) == [*range(4, 10)]
    with pytest.raises(ValueError, match=r"divided among 4 processes.*data_from_step=0"):
        rest_after_two(PAIRS, processes=4)
    assert rest_after_two(PAIRS, origin=0, processes=4) == [*range(4, 10)]


def test_an_older_checkpoints_checksum_of_a_whole_batch_is_compared():
    last = zlib.crc32(repr([zlib.crc32(PAIRS[1].tobytes()) >> 1]).encode())
    assert rest_after_two(PAIRS, checksums={"last": last}) == [*range(4, 10)]
    with pytest.raises(ValueError, match="other batches"):
        rest_after_two(PAIRS[::-1], checksums={"last": last})
