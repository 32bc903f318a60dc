"""From pydantic's errors to lines that name the key and the remedy."""

from functools import reduce

from pydantic_core import ErrorDetails

from onetrunk.config.keys import all_keys, keys_under, types_at, types_under
from onetrunk.config.schema import METHODS, OWN_METHOD, for_other_methods
from onetrunk.core.errors import UsageError, suggest
from onetrunk.data.columns.names import fold_name
from onetrunk.monitoring.redact import HIDDEN, replace_secrets


def explain(errors: list[ErrorDetails]) -> str:
    """Describe each faulty key in one line, which the alternatives of a union share."""
    lines: dict[str, str] = {}
    for error in errors:
        if error["type"] == "default_factory_not_called":  # a consequence of another error
            continue
        path = [part for part in error["loc"] if not str(part).startswith("<")]
        if error["type"] == "extra_forbidden":
            message = _explain_method_key(error) or f"unknown key. {_suggest_key(path)}"
        elif error["type"] == "method_name" and isinstance(error["input"], dict):
            path, name = [*path, "name"], error["input"].get("name")
            problem = "this key is required" if name is None else f"there is no method {name!r}"
            message = f"{problem}. {suggest(str(name), METHODS)}"
        else:
            is_own = OWN_METHOD in error["loc"]  # the schema does not know its keys
            while path and not (is_own or types_at(path)):  # the name of a union's alternative
                path.pop()
            message = _describe(error)
        lines.setdefault(".".join(map(str, path)), message)
    # A fault that spans sections has no path, and names its own key.
    return "\n".join(
        message if not key or message.startswith(f"{key}.") else f"{key}: {message}"
        for key, message in lines.items()
    )


def _explain_method_key(error: ErrorDetails) -> str | None:
    match error["loc"]:
        case ("method", tag, *_) if tag == OWN_METHOD:
            return None
        case ("method", str(tag), "beta") if "kl" in METHODS[tag.strip("<>")].model_fields:
            return "unknown key. The weight of the KL penalty is method.kl.coef."
        case ("method", "<ilql>", "beta"):
            return (
                "unknown key. The beta of decoding is generation.guidance, and that of the "
                "policy's loss is method.awac_beta."
            )
        case ("method", str(tag), *path):
            takers = [name for name, kind in METHODS.items() if reduce(types_under, path, [kind])]
            return f"{for_other_methods(tag.strip('<>'), takers)}." if takers else None
    return None


def _suggest_key(path: list[str | int]) -> str:
    if (plain := fold_name(str(path[-1]))) in keys_under(path[:-1]):
        return f"Did you mean {plain!r}?"
    others = [key for key in all_keys() if key[-1] == path[-1] and list(key) != path]
    if elsewhere := [".".join(key) for key in others]:
        return f"Did you mean {' or '.join(elsewhere)}?"
    return suggest(str(path[-1]), keys_under(path[:-1]))


def _describe(error: ErrorDetails) -> str:
    if error["type"] == "missing":
        return "this key is required."
    if error["type"] == "value_error":
        message = str(error["ctx"]["error"])
        return message if isinstance(error["ctx"]["error"], UsageError) else f"{message}."
    found = replace_secrets(error["input"], lambda *_: HIDDEN, error["loc"][-1:])
    if error["type"] == "model_type":
        return f"should be a section with keys, but is {found!r:.60}."
    shown = f"a {type(found).__name__}" if "\n" in repr(found) else f"{found!r:.60}"
    return f"{error['msg'].removeprefix('Input ')}, but is {shown}."
