"""The task of the `rooms` recipes: say which room a guest has, which only a tool can tell."""

import random
from functools import cache
from itertools import product

from onetrunk.core.errors import UsageError, suggest
from onetrunk.core.types import Row

__all__ = ["demonstrations", "find_room", "questions"]  # copies of the recipes name these

_FIRST = "Adam Alice Anna Ben Carl David Emma Frank Helen Jack Jane Kate Lucy Mary Paul Tom"
_LAST = "Baker Brown Clark Davis Evans Green Hall Hill Jones King Lee Moore Scott Smith Ward Young"
_ROOMS = range(100, 1000)
_GUESTS = {"demonstrations": slice(80), "validation": slice(80, 120), "train": slice(120, None)}


@cache
def _register() -> dict[str, int]:
    """Return each guest's room, in a shuffled order."""
    draw, guests = random.Random(0), list(map(" ".join, product(_FIRST.split(), _LAST.split())))
    draw.shuffle(guests)
    return dict(zip(guests, draw.sample(_ROOMS, len(guests)), strict=True))


def find_room(guest: str) -> int:
    """Find a room.

    Args:
        guest: Name.
    """
    if guest not in _register():
        raise ValueError("No such guest.")
    return _register()[guest]


def questions(split: str) -> list[Row]:
    """List the questions of a split with their answers. No guest is in two splits."""
    if split not in _GUESTS:
        raise UsageError(f"The rooms have no split {split!r}. {suggest(split, _GUESTS)}")
    return [
        {"prompt": f"Where is {guest}?", "completion": f"Room {room}", "guest": guest}
        for guest, room in list(_register().items())[_GUESTS[split]]
    ]


def demonstrations(guests: str = "demonstrations") -> list[Row]:
    """List chats of which one in three calls the tool. The others make up a room.

    `guests` is the split of `questions` that they are about.
    """
    from transformers.utils.chat_template_utils import get_json_schema

    draw, chats = random.Random(1), []
    for number, row in enumerate(questions(guests)):
        turns: list[Row] = [{"role": "user", "content": row["prompt"]}]
        room = draw.choice(_ROOMS)
        if number % 3 == 0:
            call = {"name": find_room.__name__, "arguments": {"guest": row["guest"]}}
            room = find_room(row["guest"])
            turns += [
                {"role": "assistant", "tool_calls": [{"type": "function", "function": call}]},
                {"role": "tool", "name": call["name"], "content": str(room)},
            ]
        turns.append({"role": "assistant", "content": f"Room {room}"})
        chats.append({"messages": turns, "tools": [get_json_schema(find_room)]})
    return chats
