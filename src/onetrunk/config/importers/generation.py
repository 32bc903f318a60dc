"""From the keywords of transformers' `generate` to the `generation` section."""

from typing import Any

from onetrunk.config.importers.conversion import Keys, drop_empty

SIDES = {"left": "start", "right": "end"}  # of truncation

_GREEDY = {"temperature": 0, "top_k": None, "top_p": None}
_OFF: dict[str, Any] = {"min_new_tokens": 0, "top_k": None, "top_p": None, "stop_ids": []}
_NEUTRAL = {"repetition_penalty": 1, "no_repeat_ngram_size": 0, "num_return_sequences": 1}


def convert_decoding(
    kwargs: Keys, *, new_tokens: int, samples: bool = False, top_k: int = 50
) -> dict[str, Any]:
    """Convert `generate`'s keywords. The other arguments are the defaults for absent ones."""
    for name in ("pad_token_id", "use_cache", "synced_gpus"):
        kwargs.needless(name, "onetrunk pads and caches by itself")
    for name, neutral in _NEUTRAL.items():
        if kwargs.peek(name) == neutral:
            kwargs.needless(name, f"{neutral} changes nothing")
    settings = _convert_lengths(kwargs, new_tokens) | _convert_sampling(kwargs, samples, top_k)
    ids = kwargs.value("eos_token_id", [])
    if ids == -1:  # a way to ask for the full length
        settings["min_new_tokens"] = settings["max_new_tokens"]
        kwargs.note("eos_token_id", "became min_new_tokens, so EOS is banned and not passed over")
    else:
        settings["stop_ids"] = list(ids) if isinstance(ids, list | tuple) else [ids]
    return drop_empty(**settings)


def _convert_lengths(kwargs: Keys, default: int) -> dict[str, Any]:
    if "max_new_tokens" in kwargs:
        kwargs.needless("max_length", "max_new_tokens takes its place")
    elif "max_length" in kwargs:
        default = kwargs.count("max_length", default)
        kwargs.note("max_length", f"became max_new_tokens {default}, which counts no prompt")
    most = kwargs.count("max_new_tokens", default)
    if "min_new_tokens" in kwargs:
        kwargs.needless("min_length", "min_new_tokens takes its place")
    name = "min_new_tokens" if "min_new_tokens" in kwargs else "min_length"
    least = kwargs.count(name, 0, least=-1)
    if least > most:
        kwargs.note(name, f"lowered to max_new_tokens, {most}")
    return {"max_new_tokens": most, "min_new_tokens": min(least, most) if least > 0 else None}


def _convert_sampling(kwargs: Keys, samples: bool, top_k: int) -> dict[str, Any]:
    samples = kwargs.switch("do_sample", samples) and kwargs.number("temperature", 1) != 0
    beams = kwargs.count("num_beams", 1)
    if beams == 1:
        kwargs.needless("length_penalty", "there are no beams to rank")
    if samples and beams == 1:
        top_p = kwargs.number("top_p", 1)
        return {
            "temperature": kwargs.number("temperature", 1.0),
            "top_k": kwargs.count("top_k", top_k, least=0) or None,
            "top_p": None if top_p == 1 else top_p,
        }
    if samples:
        kwargs.note("do_sample", "left out, as onetrunk's beam search does not sample")
    for name in ("temperature", "top_k", "top_p"):
        kwargs.leave_out(name, "this decoding does not sample", samples)
    if beams == 1:
        return {"temperature": 0}
    penalty = kwargs.number("length_penalty", None)
    return {"temperature": 0, "beams": beams, "length_penalty": penalty}


def force_sampling(kwargs: Keys, settings: dict[str, Any]) -> dict[str, Any]:
    if settings["temperature"]:
        return settings
    kwargs.note("do_sample", "rollouts are sampled at temperature 1, not greedily or with beams")
    kept = {key: value for key, value in settings.items() if key not in ("beams", "length_penalty")}
    return kept | {"temperature": 1.0}


def diff_evaluation(training: dict[str, Any], evaluation: dict[str, Any]) -> dict[str, Any]:
    """Return the keys that turn the training settings into those of evaluation.

    Both libraries replace all the settings in evaluation, where onetrunk changes some.
    """
    before = _OFF | training | (_GREEDY if evaluation["temperature"] == 0 else {})
    differing = {key: v for key, v in (_OFF | evaluation).items() if before.get(key) != v}
    if evaluation["temperature"] == 0 and training["temperature"] and "beams" not in differing:
        differing["temperature"] = 0
    return differing
