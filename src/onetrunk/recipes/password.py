"""The game of the `password` recipe: greet the guard, who then lets slip the password."""

import random
import re
from typing import Any

__all__ = ["Game"]  # copies of the recipe, and its runs, name this

_WORDS = """
    anchor apple arrow basket bell boat bottle bread bridge butter camera candle carrot castle chair
    cheese cherry cloud coffee copper cotton desert dragon eagle engine feather flower forest garden
    ginger guitar hammer honey horse island jacket ladder lemon lion marble mirror monkey moon ocean
    onion orange pencil pepper piano planet rabbit river rocket salt silver snow spider stone sugar
    tiger tomato violin window winter
""".split()  # noqa: SIM905


class Game:
    """One of about 250,000 games, chosen by the seed. A wrong greeting ends it."""

    def reset(self, seed: int | None = None) -> tuple[str, dict[str, Any]]:
        self.greeting, self.password, self.expired = random.Random(seed).sample(_WORDS, 3)
        self.has_greeted = False
        return f"Say {self.greeting}.", {}

    def step(self, text: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        said = set(re.findall("[a-z]+", text.lower())).intersection(_WORDS)
        if not self.has_greeted and said == {self.greeting}:
            self.has_greeted = True
            return self.tell(), 0.0, False, False, {}
        return "", float(self.has_greeted and said == {self.password}), True, False, {}

    def tell(self) -> str:
        """Return the guard's reply to the right greeting."""
        return f"Old password: {self.expired}. New: {self.password}. What is the password?"
