"""Several real processes, on each engine, give the rollouts and the weights of one."""

from itertools import product

import pytest

import tiny
from together import ENGINES, assert_as_alone, job

METHODS = ("ppo", "nlpo", "sft", "reward")
WAYS = list(tiny.WAYS)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("turn", [0, *(pytest.param(n, marks=pytest.mark.full) for n in (1, 2))])
def test_two_processes_train_as_one(saved_model, engine, turn):
    """The three turns give each method and kind of model every way to train."""
    cases = enumerate(product(METHODS, ("gpt2", "t5")), turn + list(ENGINES).index(engine))
    configs = {
        f"{method}-{family}-{WAYS[at % 3]}": job(method, saved_model(family), WAYS[at % 3])
        for at, (method, family) in cases
    }
    assert_as_alone(engine, configs)
