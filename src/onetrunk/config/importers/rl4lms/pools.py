"""RL4LMs' data pools as hub sets. Rows with the standard columns can stand in for each."""

from typing import Any

from onetrunk.config.importers.conversion import Keys, drop_empty, mark_place
from onetrunk.config.importers.rl4lms.measures import read_id, wrap_own_class
from onetrunk.data.config import PARQUET_EXPORT

_FUNCTIONS = "onetrunk.compat.pools"
_ENGLISH_TO_GERMAN = {
    "iwslt2017en_de": {
        "name": "IWSLT/iwslt2017",
        "config": "iwslt2017-de-en",
        "revision": PARQUET_EXPORT,
    },
    "wmt14_processed_en_de": {"name": "stas/wmt14-en-de-pre-processed", "revision": PARQUET_EXPORT},
    "wmt16newsonly": {"name": "Helsinki-NLP/news_commentary", "config": "de-en"},
}


def convert_pool(pool: Keys, new_tokens: int | None) -> dict[str, dict[str, Any]]:
    """Convert a data pool. `new_tokens` is the length of a rollout, if the method samples."""
    name, args = read_id(pool), pool.section("args")
    if name == "cnn_daily_mail":
        return _convert_articles(args)
    if name in ("imdb", "imdb_seq2seq"):
        data = _convert_reviews(pool, args, new_tokens)
    elif name in (*_ENGLISH_TO_GERMAN, "wmt16"):
        data = _convert_translations(name, args)
    else:
        data = _convert_other(name, pool, args)
    if "eval" in data:
        pool.note("id", "it became data.train and data.eval. To use other rows, replace both")
    return {"data": data, "evaluation": {}}


def _convert_other(name: str, pool: Keys, args: Keys) -> dict[str, Any]:
    match name:
        case "commongen":
            separator = args.text("concept_separator_token", " ")
            ends = args.text("prefix", "summarize: "), args.text("concept_end_token", " ")
            return drop_empty(
                train={"name": "allenai/common_gen"},
                prepare=_call("commongen", separator=separator),
                template=_template(*ends),
            )
        case "totto":
            is_whole = args.choice(
                "representation", {"subtable": False, "fulltable": True}, "subtable"
            )
            return {
                "train": {"name": "google-research-datasets/totto", "revision": PARQUET_EXPORT},
                "prepare": _call("totto", whole=is_whole),
            }
        case "narrative_qa":
            pool.note("id", "narrative_qa's prompts are made from the hub's set, not UnifiedQA's")
            return {"train": {"name": "deepmind/narrativeqa"}, "prepare": _call("narrative_qa")}
        case "daily_dialog":
            args.require("context_size")
            return {
                "train": {"name": "li2017dailydialog/daily_dialog", "revision": PARQUET_EXPORT},
                "prepare": _call("daily_dialog", context=args.count("context_size", None)),
                "template": "{prompt} <EOU>",
            }
        case "dummy_pool":
            args.require("prompt")
            prompt, count = args.text("prompt", ""), args.count("n_samples", 100)
            return {"train": _call("dummy_pool", prompt=prompt, count=count)}
    if ":" in name:
        return {"train": wrap_own_class(pool, "pool"), "eval": wrap_own_class(pool, "pool")}
    pool.note("id", f"onetrunk has no data pool {name}, so a place is marked for your own rows")
    args.lose_the_rest(f"it belongs to {name}")
    return {"train": mark_place(f"the rows of the pool {name}, with a prompt and its references")}


def _convert_articles(args: Keys) -> dict[str, dict[str, Any]]:
    most, words = args.count("max_size", None), args.count("truncate_article", None)
    if words:
        args.note("truncate_article", "words are split at white space, not by nltk")
    data = drop_empty(
        train=drop_empty(
            name="abisee/cnn_dailymail", config="3.0.0", split=most and f"train[:{most}]"
        ),
        prepare=words and _call("cnn_daily_mail", words=words),
        columns=_columns("article", "highlights"),
        template=_affixes(args),
    )
    return {"data": data, "evaluation": drop_empty(max_rows=most)}


def _convert_reviews(pool: Keys, args: Keys, new_tokens: int | None) -> dict[str, Any]:
    args.lost("seed", "held-out rows are chosen by their hash")
    held_out = "at most 256 reviews are held out, not a fifth (see data.held_out)"
    # In RL only perplexity reads the completion, and a whole review can exceed the context.
    prepare = _call("imdb", words=new_tokens)
    if read_id(pool) == "imdb_seq2seq":
        share = args.number("positive_ratio", 1.0)
        prepare = _call("imdb_seq2seq", share=share, words=new_tokens)
        held_out += ", and they too are positive"
    pool.note("id", held_out)
    return {"train": {"name": "stanfordnlp/imdb"}, "prepare": prepare}


def _convert_translations(name: str, args: Keys) -> dict[str, Any]:
    source, target, train = "en", "de", _ENGLISH_TO_GERMAN.get(name)
    if train is None:
        args.require("wmt_id", "source_language", "target_language")
        source, target = args.text("source_language", ""), args.text("target_language", "")
        pair = sorted([source, target], key=lambda language: (language == "en", language == "de"))
        wmt_id = args.text("wmt_id", "")
        train = {"name": wmt_id if "/" in wmt_id else f"wmt/{wmt_id}", "config": "-".join(pair)}
    return drop_empty(
        train=dict(train),
        eval={"name": "wmt/wmt16", "config": "de-en"} if name == "wmt16newsonly" else None,
        columns=_columns(f"translation.{source}", f"translation.{target}"),
        template=_affixes(args),
    )


def _call(function: str, **args: Any) -> dict[str, Any]:
    return drop_empty(function=f"{_FUNCTIONS}:{function}", args=drop_empty(**args))


def _columns(prompt: str, completion: str) -> dict[str, list[str]]:
    return {"prompt": [prompt, "prompt"], "completion": [completion, "completion"]}


def _affixes(args: Keys) -> str | None:
    return _template(args.text("prompt_prefix", ""), args.text("prompt_suffix", ""))


def _template(*ends: str) -> str | None:
    literals = [end.replace("{", "{{").replace("}", "}}") for end in ends]
    return "{prompt}".join(literals) if any(ends) else None
