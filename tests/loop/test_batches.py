import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_suite as js


def listed(batches):
    return [batch.tolist() for batch in batches]


def test_without_a_seed_the_order_is_kept_and_so_is_the_short_batch():
    data = js.batches(np.arange(5), 2)
    assert listed(data) == listed(data.epoch(3)) == [[0, 1], [2, 3], [4]]
    assert len(data) == 3
    assert listed(js.batches(jnp.arange(2), 8)) == [[0, 1]]


def test_the_order_depends_on_the_seed_and_the_epoch_alone():
    def order(seed, epoch, size=7):
        return np.concatenate([*js.batches(np.arange(50), size, seed=seed).epoch(epoch)]).tolist()

    orders = [order(seed, epoch) for seed in (0, 1) for epoch in (0, 1)]
    assert all(sorted(o) == list(range(50)) for o in orders)
    assert len({tuple(o) for o in orders}) == 4
    assert order(1, 0, size=50) == orders[2]
    data = js.batches(np.arange(50), 7, seed=0)
    assert listed(data) == listed(data)
    assert listed(data.epoch(1, start=3)) == listed(data.epoch(1))[3:]


def test_leaves_are_shuffled_together(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(12).reshape(6, 2))
    arrays = {"x": np.load(tmp_path / "x.npy", mmap_mode="r"), "rest": (np.arange(6), None)}
    for batch in js.batches(arrays, 4, seed=3):
        assert batch["x"][:, 0].tolist() == (2 * batch["rest"][0]).tolist()


def test_the_processes_parts_make_up_each_batch(monkeypatch):
    data = js.batches(np.arange(9), 4, seed=0)
    whole, parts = listed(data), []
    monkeypatch.setattr(jax, "process_count", lambda: 3)
    for index in range(3):
        monkeypatch.setattr(jax, "process_index", lambda index=index: index)
        parts.append(listed(data))
    assert [a + b + c for a, b, c in zip(*parts, strict=True)] == whole
    assert [len(part[0]) for part in parts] == [2, 1, 1]


@pytest.mark.parametrize(
    ("arrays", "size", "seed", "message"),
    [
        ({"a": np.ones(3), "b": np.ones(4)}, 2, None, "'a' has 3 examples but 'b' has 4"),
        (np.ones(0), 2, None, "empty"),
        ({}, 2, None, "no arrays"),
        ([1, 2, 3], 2, None, "Convert lists"),
        ({"text": np.array(["a"])}, 2, None, "'text'"),
        (np.ones(3), 0, None, "batch_size must be a whole number of at least 1"),
        (np.ones(3), 2, -1, "seed must be a whole number"),
        (np.ones(3), 2, 2**32, "seed must be less"),
    ],
)
def test_bad_arguments_are_named(arrays, size, seed, message):
    with pytest.raises((TypeError, ValueError), match=message):
        js.batches(arrays, size, seed=seed)


@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey])
def test_a_key_is_not_a_seed(make):
    with pytest.raises(TypeError, match="such as 0, not a key"):
        js.batches(np.ones(3), 2, seed=make(0))


def test_a_short_last_batch_can_be_dropped():
    data = js.batches(np.arange(5), 2, drop_remainder=True)
    assert (len(data), [batch.tolist() for batch in data]) == (2, [[0, 1], [2, 3]])
    with pytest.raises(ValueError, match="leaves no batch of 6, as there are only 5"):
        js.batches(np.arange(5), 6, drop_remainder=True)
