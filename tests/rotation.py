"""Choosing the cases of a parametrised test that CI runs. The others run under `full`."""

import random


def covering(cases, seed):
    """The indices of a few cases, among which each value of each parameter comes at least once.

    Tests have different seeds, so that together they try many combinations.
    """
    values = [{(name, repr(value)) for name, value in case.items()} for case in cases]
    order = random.Random(seed).sample(range(len(cases)), len(cases))
    missing, chosen = set().union(*values), set()
    while missing:
        best = max(order, key=lambda at: len(values[at] & missing))
        chosen.add(best)
        missing -= values[best]
    return chosen
