"""Each target on its seeds, on the inputs that once failed, and on a fixed set of mutations."""

import random

import pytest

from blockhaul.runtime.errors import UsageError
from tests.fuzz.contract import EndlessError, watching
from tests.fuzz.mutations import mutated
from tests.fuzz.registry import HERE, Target, all_targets

TARGETS = all_targets()


@pytest.mark.filterwarnings("ignore:Possible:FutureWarning")  # `re`, on a glob such as [[a]
@pytest.mark.parametrize(
    "target",
    [
        pytest.param(each, id=name, marks=[pytest.mark.slow] * each.slow)
        for name, each in TARGETS.items()
    ],
)
def test_a_parser_takes_its_seeds_and_keeps_the_contract_on_all_else(target):
    rng, seeds = random.Random(target.name), target.seeds()
    for seed in seeds:
        target.run(seed)
    mutations = [mutated(rng.choice(seeds), rng) for _ in range(target.rounds)]
    with watching() as accepts:
        for data in [*target.once_failed(), *mutations]:
            try:
                accepts(target, data)
            except BaseException as error:
                error.add_note(f"the input was {data!r}")
                raise


def test_every_input_that_once_failed_has_its_target():
    assert {path.stem for path in (HERE / "failed").iterdir()} <= TARGETS.keys()


def refuse(data):
    raise UsageError(data.decode())


def spin(data):
    while data:
        pass


@pytest.mark.parametrize(
    ("run", "data", "breach"),
    [
        (int, b"x", ValueError),
        (lambda data: bytearray(int(data)), b"9000000", MemoryError),
        (refuse, b"", AssertionError),
    ],
)
def test_a_breach_is_noticed(run, data, breach):
    with watching() as accepts:
        assert accepts(Target("", run, list), b"1") == (run is not refuse)
        with pytest.raises(breach):
            accepts(Target("", run, list), data)


def test_an_endless_loop_is_noticed():
    with watching(cpu_seconds=0.02) as accepts, pytest.raises(EndlessError):
        accepts(Target("", spin, list), b"1")
