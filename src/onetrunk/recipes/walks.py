"""The task of the `randomwalks` recipes: reach node `a` of a directed graph in the fewest moves.

`python -m onetrunk.recipes.walks` prints the recipes' data.
"""

import random
from functools import cache
from itertools import pairwise
from string import ascii_lowercase

__all__ = ["jumps", "optimality"]  # copies of the recipes, and their runs, name these

NODES = ascii_lowercase[:21]  # a node's token id is its place here
GOAL = 0
MOST_MOVES = 10
_EDGE_CHANCE = 0.15
_WALKS = 4000


@cache
def _graph() -> tuple[list[list[int]], dict[int, int]]:
    """Return each node's successors, and its distance from the goal."""
    draw, nodes = random.Random(0).random, range(len(NODES))
    while True:
        edges = [[to for to in nodes if to != node and draw() < _EDGE_CHANCE] for node in nodes]
        distances = {GOAL: 0}
        for moves in range(1, MOST_MOVES):
            arriving = [node for node in nodes if distances.keys() & edges[node]]
            distances = dict.fromkeys(arriving, moves) | distances
        if len(distances) == len(NODES):
            return edges, distances


def optimality(prompts: list[str], completion_ids: list[list[int]]) -> list[float]:
    """Score 1 for a shortest path, down to 0 for one of 10 moves or one that leaves the edges."""
    distances = _graph()[1]
    return [
        max(MOST_MOVES - len(moves), 0) / (MOST_MOVES - distances[NODES.index(start)])
        if moves[-1] == GOAL and not any(jumped)
        else 0.0
        for start, moves, jumped in zip(
            prompts, completion_ids, jumps(prompts, completion_ids), strict=True
        )
    ]


def jumps(prompts: list[str], completion_ids: list[list[int]]) -> list[list[float]]:
    """Return the share of the moves that follow no edge, placed on those moves."""
    edges = dict(enumerate(_graph()[0]))
    return [
        [(to not in edges.get(at, ())) / len(moves) for at, to in pairwise([start, *moves])]
        for start, moves in zip(map(NODES.index, prompts), completion_ids, strict=True)
    ]


def random_walks() -> str:
    """Return a CSV of walks that take edges at random, until they arrive or run out of moves."""
    draw, lines = random.Random(1).random, ["prompt,completion,reward"]
    for number in range(_WALKS):
        path = [1 + number % (len(NODES) - 1)]
        while path[-1] != GOAL and len(path) <= MOST_MOVES:
            onward = _graph()[0][path[-1]]
            path.append(onward[int(draw() * len(onward))])
        start, *moves = (NODES[node] for node in path)
        lines.append(f"{start},{''.join(moves)},{optimality([start], [path[1:]])[0]:.4f}")
    return "\n".join(lines)


if __name__ == "__main__":
    print(random_walks())
