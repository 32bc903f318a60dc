"""`onetrunk recipes`."""

from onetrunk import recipes


def show_recipes(name: str | None = None, /) -> None:
    """List the bundled recipes, or print one to start from.

    Parameters
    ----------
    name
        The recipe to print.
    """
    if name is not None:
        print(recipes.text(name), end="")
        return
    for known in recipes.names():
        print(f"{known:<14} {recipes.summary(known)}")
