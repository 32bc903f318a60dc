"""A saved model's README.md. It may be published, so it names no path, address or argument."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from onetrunk.config.runs import trains_q_heads
from onetrunk.config.save import drop_unused_keys, is_placeholder, plain
from onetrunk.config.schema import METHODS, Config
from onetrunk.core.files import CARD, SAVED_MODELS
from onetrunk.data.config import lists_sources
from onetrunk.data.sources.names import looks_like_hub_id
from onetrunk.model.loading.manifest import add_file
from onetrunk.scoring.evaluation.decoding import decoding_of_run, explain_figures
from onetrunk.training.run_folder.snippet import SavedModel

_SETTINGS = (
    *("model.top_layers", "model.lora", "model.precision", "model.quantization", "method"),
    *("generation", "optimizer", "data.max_prompt_tokens", "data.max_completion_tokens"),
    "run.seed",
)
_FIGURES = (
    *("loss", "accuracy", "margin"),
    *("reward", "kl", "teacher_kl", "entropy", "response_tokens"),
)
_NEW_TOKENS = 48  # in the snippet of a method that does not generate

Sections = Mapping[str, Any]
Line = Mapping[str, Any]


def write_card(
    place: Path, config: Config | Sections, record: Mapping[str, Any], lines: Sequence[Line]
) -> None:
    """Write the model card from the model's `record` and the `lines` of metrics.jsonl.

    `config` may be the sections of a run's config.yaml, which need none of the user's code.
    A save removes the card that onetrunk wrote, so one that is there is the user's, and stays.
    """
    if (place / CARD).exists():
        return
    sections = _sections(config) if isinstance(config, Config) else config
    saved = SavedModel(place)
    lines = [line for line in lines if line.get("step", math.inf) <= record.get("step", math.inf)]
    snippet = saved.snippet(
        sections.get("generation", {}).get("max_new_tokens", _NEW_TOKENS),
        has_remote_code=sections["model"].get("load_kwargs", {}).get("trust_remote_code", False),
    )
    parts = [
        f"---\n{yaml.safe_dump(_front_matter(sections, saved), sort_keys=False)}---",
        *_introduction(sections, saved, record),
        f"## Use\n\n```python\n{snippet}\n```",
        *_caveats(sections, saved),
        *_table(_title_of_rewards(sections), ("Reward", "Weight"), _rewards(sections)),
        *_held_out(sections, lines),
        *_last_step(lines),
        *_table("Settings", ("Key", "Value"), _settings(sections)),
    ]
    text = "\n\n".join(parts).encode(errors="backslashreplace").decode()
    add_file(place, CARD, f"{text}\n")


def _sections(config: Config) -> Sections:
    sections = plain(config)
    drop_unused_keys(config, sections)
    return sections


def _front_matter(sections: Sections, saved: SavedModel) -> dict[str, Any]:
    model, method = sections["model"], sections["method"]["name"]
    # An adapter that went on from another adapter has the same base as that.
    base = saved.adapter_base if saved.is_adapter else model["name"]
    sources = (name for key in ("train", "eval") for name in _set_names(sections["data"].get(key)))
    tags = {
        "onetrunk": True,
        _short(method): _is_built_in(method),
        "reward-model": saved.is_classifier,
        "lora": saved.is_adapter,
        "text2text-generation": saved.is_encoder_decoder and not saved.is_classifier,
    }
    keys = {
        "library_name": "peft" if saved.is_adapter else "transformers",
        "pipeline_tag": "text-classification" if saved.is_classifier else "text-generation",
        "base_model": _is_hub_id(base) and not model.get("random_init") and base,
        "datasets": list(dict.fromkeys(filter(_is_hub_id, sources))),
        "tags": [tag for tag, applies in tags.items() if applies],
    }
    return {key: value for key, value in keys.items() if value}


def _introduction(sections: Sections, saved: SavedModel, record: Mapping[str, Any]) -> list[str]:
    model, method = sections["model"], _short(sections["method"]["name"])
    kind = "reward model" if saved.is_classifier else "model"
    kind = "LoRA adapter" if saved.is_adapter else kind
    origin = _describe(model["name"], "model")
    origin = f"random weights in the shape of {origin}" if model.get("random_init") else origin
    sets = (_describe(name, "data") for name in _set_names(sections["data"]["train"]))
    data = " and ".join(dict.fromkeys(sets))
    if environment := sections.get("environment"):
        played = "episodes in an environment" if environment["factory"] else "episodes with tools"
        data = played if sections["data"]["train"] is None else f"{played}, from {data}"
    sentences = [f"It started from {origin}, and was trained with onetrunk on {data}."]
    if _is_built_in(method) and (teacher := sections["method"].get("teacher")):
        sentences.append(f"Its teacher was {_describe(teacher['model'], 'model')}.")
    if (step := record.get("step")) is not None:
        total = f" of {record['steps']}" if "steps" in record else ""
        rest = ", and part of the next" if record.get("and_part_of_the_next") else ""
        sentences.append(f"These are the weights after step {step}{total}{rest}.")
    if "by" in record:
        sentences.append(f"Of the steps evaluated, it has the best {_code(record['by'])}.")
    return [f"# A {kind} trained by {_code(method)}", " ".join(sentences)]


def _caveats(sections: Sections, saved: SavedModel) -> Iterator[str]:
    if saved.is_adapter and not saved.has_own_base and not _is_hub_id(saved.adapter_base):
        yield (
            "The adapter needs its base, a local folder that `adapter_config.json` names. "
            "`onetrunk export --merge` writes a model that stands alone."
        )
    if trains_q_heads(sections):
        yield "This samples without ILQL's Q heads. `onetrunk generate` is guided by them."


def _title_of_rewards(sections: Sections) -> str:
    name = sections["method"]["name"]
    trains = not _is_built_in(name) or getattr(METHODS[name], "learns_from_rewards", False)
    return "Rewards" if trains else "Rewards, which only evaluated it"


def _rewards(sections: Sections) -> Iterator[tuple[str, str]]:
    for entry in sections.get("rewards", ()):
        if "function" in entry:
            what = f"the function {_code(_short(entry['function']))}"
        elif "metric" in entry:
            what = f"the metric {_code(entry['metric'])}"
        elif "judge" in entry:
            what = f"the judge {_code(Path(entry['model']).name)}"
        else:
            what = _describe(entry["model"], "model") if "model" in entry else "a reward server"
        name = f"{_code(entry['name'])}: " if entry.get("name") else ""
        yield name + what, _figure(entry.get("weight", 1))


def _held_out(sections: Sections, lines: Sequence[Line]) -> list[str]:
    before = _figures_under(lines[0], "eval/initial/") if lines else {}
    for line in reversed(lines):
        evaluated = _figures_under(line, "eval/")
        found = {k: v for k, v in evaluated.items() if not k.startswith("initial/")}
        if found:
            columns = {"Before training": before, f"After step {line['step']}": found}
            columns = {heading: column for heading, column in columns.items() if column}
            rows = ((_code(k), *(_figure(c.get(k)) for c in columns.values())) for k in found)
            title, table = _table("Held-out figures", ("Figure", *columns), rows)
            return [title, explain_figures(decoding_of_run(sections), found), table]
    return []


def _figures_under(line: Line, prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): v for key, v in line.items() if key.startswith(prefix)}


def _last_step(lines: Sequence[Line]) -> list[str]:
    if not lines:
        return []
    rows = [
        (_code(name), _figure(value))
        for name, value in lines[-1].items()
        if name in _FIGURES or name.startswith("reward/")
    ]
    return _table("Training figures", ("Figure", f"At step {lines[-1]['step']}"), rows)


def _settings(sections: Sections) -> Iterator[tuple[str, str]]:
    for key in _SETTINGS:
        section, _, name = key.partition(".")
        value = sections.get(section, {}).get(name) if name else sections.get(section)
        is_own = key == "method" and not _is_built_in(sections["method"]["name"])
        yield from _scalars(key, value, with_words=not is_own)


def _scalars(key: str, value: Any, with_words: bool) -> Iterator[tuple[str, str]]:
    """Yield a section's numbers, and its text only where that is one of onetrunk's own words."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            if name not in ("critic_from", "teacher", "stop"):
                yield from _scalars(f"{key}.{name}", item, with_words)
    elif isinstance(value, int | float) or (with_words and isinstance(value, str)):
        yield _code(key), str(value).lower()


def _table(title: str, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    if not (rows := list(rows)):
        return []
    cells = ([cell.replace("|", r"\|") for cell in row] for row in rows)
    lines = (f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *cells))
    return [f"## {title}", "\n".join(lines)]


def _is_built_in(method: Any) -> bool:
    return isinstance(method, str) and method in METHODS


def _is_hub_id(name: Any) -> bool:
    return isinstance(name, str) and looks_like_hub_id(name) and not Path(name).exists()


def _set_names(source: Any) -> list[Any]:
    entries = source if isinstance(source, list) and lists_sources(source) else [source]
    return [one.get("name", one) if isinstance(one, Mapping) else one for one in entries]


def _describe(source: Any, noun: str) -> str:
    if _is_hub_id(source):
        return _code(source)
    if isinstance(source, Mapping) and "function" in source:
        return f"the rows that {_code(_short(source['function']))} loads"
    if not isinstance(source, str):
        return f"{'a ' * (noun == 'model')}{noun} given in Python"
    path = Path(source)
    name = f"{path.parent.name}/{path.name}" if path.name in SAVED_MODELS else path.name
    return f"the local {noun} {_code(name)}"


def _short(code: Any) -> str:
    """Name a function or a class without its file."""
    return str(next(iter(code.values())) if is_placeholder(code) else code).rpartition(":")[2]


def _code(text: str) -> str:
    """Make a code span that nothing in a user's text can end, or turn into markup."""
    return "`" + re.sub(r"[`\x00-\x1f]", " ", text) + "`"


def _figure(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, int | float) and math.isfinite(value) else "-"
