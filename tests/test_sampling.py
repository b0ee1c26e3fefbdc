"""The samples of tests/sampling.py are complete, small, repeatable and different for each seed."""

import itertools

import pytest

from tests import platforms, sampling

AXES = {"rule": list("abcdefgh"), "dtype": [16, 32, 64], "jit": [False, True], "size": [1, 2, 3]}
PRODUCT = list(itertools.product(*AXES.values()))


@pytest.fixture(autouse=True)
def _sampled(monkeypatch):
    monkeypatch.setenv(sampling.SEED, "first")
    monkeypatch.delenv(sampling.EXHAUSTIVE, raising=False)


def rows(axes=AXES, **options):
    return [tuple(case.values()) for _, case in sampling.covering_cases(axes, **options)]


def pairs(rows):
    return {pair for row in rows for pair in itertools.combinations(enumerate(row), 2)}


def test_every_pair_occurs_in_few_cases():
    assert pairs(rows()) == pairs(PRODUCT)
    assert len(rows()) <= 30  # The least possible is 24, and the product has 144.


def test_strength_one_has_every_value_in_as_many_cases_as_the_longest_axis():
    cases = rows(strength=1)
    assert len(cases) == 8
    assert [set(column) for column in zip(*cases, strict=True)] == [*map(set, AXES.values())]


def test_invalid_cases_are_left_out_and_every_valid_pair_remains():
    cases = rows(valid=lambda jit, rule: jit or rule != "a")
    allowed = [row for row in PRODUCT if row[2] or row[0] != "a"]
    assert set(cases) < set(allowed)
    assert pairs(cases) == pairs(allowed)
    with pytest.raises(ValueError, match="no valid case"):
        rows(valid=lambda rule: False)


def test_a_seed_repeats_its_sample_and_other_seeds_reach_every_case(monkeypatch):
    assert rows() == rows() != rows(salt="another test")
    assert sampling.rotating(range(50), 3) == sampling.rotating(range(50), 3)
    cases, values = set(), set()
    for seed in range(60):
        monkeypatch.setenv(sampling.SEED, str(seed))
        cases.update(rows())
        chosen = sampling.rotating("abcdefgh", 3)
        assert len(set(chosen)) == 3
        values.update(chosen)
    assert cases == set(PRODUCT)
    assert values == set("abcdefgh")


def test_every_nth_starts_anywhere_and_is_never_empty(monkeypatch):
    samples = set()
    for seed in range(20):
        monkeypatch.setenv(sampling.SEED, str(seed))
        samples.add(sampling.every_nth("abcdef", 3))
        assert sampling.every_nth("a", 16) == "a"
    assert samples == {"ad", "be", "cf"}
    assert sampling.every_nth([], 16) == []


def test_exhaustive_gives_everything(monkeypatch):
    monkeypatch.setenv(sampling.EXHAUSTIVE, "1")
    assert rows() == PRODUCT
    assert sampling.rotating("abc", 1) == ["a", "b", "c"]


def test_a_dict_gives_its_values_and_names_the_cases():
    @sampling.covering(size={"small": 1, "large": 9}, flag=[True], cast=[float])
    def test(size, flag, cast): ...

    (mark,) = test.pytestmark
    assert mark.args[0] == ["size", "flag", "cast"]
    assert {case.id: case.values for case in mark.args[1]} == {
        "small-flag=True-float": (1, True, float),
        "large-flag=True-float": (9, True, float),
    }


@sampling.covering(each_platform=["tpu"])
def test_a_platform_reaches_its_fixture(each_platform):
    assert platforms.code_for.value == "tpu"


def test_a_set_is_refused_since_workers_would_disagree():
    with pytest.raises(TypeError, match="sorted"):
        sampling.rotating({"a", "b"}, 1)


@pytest.mark.slow
def test_there_is_a_seed_outside_git(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    assert sampling.commit(tmp_path) == "0"
    monkeypatch.setenv("PATH", str(tmp_path))
    assert sampling.commit() == "0"


class Item:
    def __init__(self, nodeid):
        self.nodeid = nodeid

    def get_closest_marker(self, name):
        return name in self.nodeid


def test_only_a_marked_test_is_halved_and_other_seeds_reach_its_other_cases(monkeypatch):
    marked, plain = ([Item(f"{name}[{i}]") for i in range(5)] for name in ("halved", "plain"))
    reached = set()
    for seed in range(10):
        monkeypatch.setenv(sampling.SEED, str(seed))
        kept = sampling.halved(marked + plain)
        assert kept[3:] == plain
        reached.update(kept[:3])
    assert reached == set(marked)
    monkeypatch.setenv(sampling.EXHAUSTIVE, "1")
    assert sampling.halved(marked) == marked
