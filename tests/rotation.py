"""Choosing the cases of a parametrised test that CI runs. The others run under `full`."""

import random


def covering(cases, seed, at_most=None):
    """Choose a few cases, by index, among which each value of each parameter comes once or more.

    `at_most` cuts that short, for slow tests. Tests have different seeds, so that together they
    try many combinations.
    """
    values = [{(name, repr(value)) for name, value in case.items()} for case in cases]
    order = random.Random(seed).sample(range(len(cases)), len(cases))
    missing, chosen = set().union(*values), set()
    while missing and len(chosen) != at_most:
        best = max(order, key=lambda at: len(values[at] & missing))
        chosen.add(best)
        missing -= values[best]
    return chosen
