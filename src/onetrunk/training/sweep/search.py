"""Choosing the next trial. That depends only on the space and on the trials so far."""

import json
import math
from collections.abc import Iterator, Sequence
from itertools import chain, product
from random import Random
from typing import NamedTuple

from onetrunk.training.sweep.space import Choice, Point, Space

_SPARE_DRAWS = 2000  # that all repeat a trial, after which the space counts as used up
_ASKS = 8  # of Optuna, which proposes good values again, before a random draw takes its place


class Outcome(NamedTuple):
    point: Point
    gain: float | None  # the score, negated if lower is better. None after a failure


def propose(space: Space, outcomes: Sequence[Outcome]) -> Point | None:
    """Return a point whose values have not been tried, or None if the sweep is complete."""
    if len(outcomes) >= space.trials:
        return None
    tried = {_identify(space, outcome.point) for outcome in outcomes}
    asked = _ask_optuna(space, outcomes) if space.search == "optuna" else iter(())
    points = chain(asked, draw_points(space))
    return next((point for point in points if _identify(space, point) not in tried), None)


def draw_points(space: Space) -> Iterator[Point]:
    """Yield random draws, each with every combination of the grids."""
    generator, grids = Random(space.seed), space.grids
    for _ in range(1 if grids.keys() == space.parameters.keys() else space.draws + _SPARE_DRAWS):
        own = (grids[k].landmarks if k in grids else [generator.random()] for k in space.parameters)
        yield from map(list, product(*own))


def _identify(space: Space, point: Point) -> str:
    return json.dumps(space.values_at(point))


def _ask_optuna(space: Space, outcomes: Sequence[Outcome]) -> Iterator[Point]:
    """Tell a new study all that is known, so that no state of Optuna's has to be stored."""
    import optuna
    from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    choices = {key: d for key, d in space.parameters.items() if isinstance(d, Choice)}
    distributions: dict[str, BaseDistribution] = {
        key: CategoricalDistribution(range(len(choices[key].values)))
        if key in choices
        else FloatDistribution(0, 1)
        for key in space.parameters
    }
    sampler = optuna.samplers.TPESampler(
        n_startup_trials=min(max(space.trials // 4, 3), 10),
        seed=Random(f"{space.seed} {len(outcomes)}").getrandbits(32),
    )
    study = optuna.create_study(direction="maximize", sampler=sampler)
    for point, gain in outcomes:
        pairs = zip(space.parameters, point, strict=True)
        study.enqueue_trial({k: choices[k].index(at) if k in choices else at for k, at in pairs})
        # A trial that is told as failed would teach it nothing, and it would go there again.
        study.tell(study.ask(distributions), -math.inf if gain is None else gain)
    for _ in range(_ASKS):
        asked = study.ask(distributions).params
        yield [choices[k].landmarks[asked[k]] if k in choices else asked[k] for k in distributions]
