"""RL4LMs' rewards and metrics, which share most of their ids."""

from typing import Any

from onetrunk.config.importers.conversion import Keys, drop_empty, mark_place, tidy
from onetrunk.config.importers.rl4lms.model_metrics import convert_bleurt, convert_summac

Entry = dict[str, Any]

ADAPTERS = "onetrunk.compat.rl4lms"

_FUNCTIONS = "onetrunk.compat.rewards"
_MIN_TOKENS = 20  # the default of increasing_numbers
_NO_SPICE = "onetrunk has no SPICE"
_CIDER = (
    "CIDEr's document frequencies are those of the data, not of a batch, and it ignores case and "
    "punctuation"
)
_ROUGES = {name.lower(): name for name in ("rouge1", "rouge2", "rougeL", "rougeLsum")}
_ENCODERS = {  # bert-score's own choices
    "en": None,
    "zh": "google-bert/bert-base-chinese",
    "tr": "dbmdz/bert-base-turkish-cased",
    "en-sci": "allenai/scibert_scivocab_uncased",
}
_MULTILINGUAL = "google-bert/bert-base-multilingual-cased"


def read_id(entry: Keys) -> str:
    entry.require("id")
    return entry.text("id", "")


def wrap_own_class(entry: Keys, adapter: str) -> Entry:
    """Wrap the class that an id of the form `file.py:Class` names in an adapter."""
    args = entry.section("args")
    return _wrap(adapter, read_id(entry), {name: args.value(name) for name in args})


def add_template(entries: list[Any], template: str | None) -> list[Any]:
    """Give wrapped classes the template, since they read the prompt with its prefix and suffix."""
    return [
        entry | {"args": entry["args"] | drop_empty(template=template)}
        if _is_wrapped(entry)
        else entry
        for entry in entries
    ]


def _wrap(adapter: str, path: str, args: dict[str, Any]) -> Entry:
    name = {} if adapter == "pool" else {"name": path.rpartition(":")[2]}
    return {"function": f"{ADAPTERS}:{adapter}", "args": drop_empty(wraps=path, args=args), **name}


def _is_wrapped(entry: Entry | str) -> bool:
    return isinstance(entry, dict) and entry.get("function", "").startswith(ADAPTERS)


def convert_rewards(reward_fn: Keys) -> list[Entry]:
    name, args = read_id(reward_fn), reward_fn.section("args")
    if ":" in name:
        return [wrap_own_class(reward_fn, "Reward")]
    shaping = args.text("shaping_fn", None)
    entries = _convert_reward(name, reward_fn, "id", args)
    if shaping is not None:
        entries += _convert_reward(shaping, args, "shaping_fn", Keys({}, args.key("shaping_fn")))
    return entries


def _convert_reward(name: str, owner: Keys, key: str, args: Keys) -> list[Entry]:
    if ":" in name:
        return [_wrap("Reward", name, {})]
    if name == "learned_reward":
        return [_convert_classifier(args)]
    if name in ("rouge", "rouge_combined"):
        _note_single_reference(args)
        if name == "rouge_combined":
            return [{"metric": kind, "weight": 1 / 3} for kind in ("rouge1", "rouge2", "rougeL")]
        args.require("rouge_type")
        return [{"metric": args.choice("rouge_type", _ROUGES, "")}]
    if name == "ter":
        owner.note(key, "the reward is -TER, where RL4LMs gives 1 - TER")
    if name == "bleu":
        owner.note(key, "BLEU is smoothed, so a response without a matching 4-gram can score")
    if name == "spider":
        return [_convert_spider(owner, key, args)]
    if name in ("common_gen_repeat_penalty", "common_gen_repeat_penalty_batched"):
        return [{"function": f"{_FUNCTIONS}:common_gen_repeat_penalty"}]
    if found := _convert_shared(name, owner, key, args):
        return [found]
    owner.note(
        key,
        f"onetrunk has no reward {name}, so a place is marked for your own function. To keep an "
        "RL4LMs class, write FILE.py:Class in this key instead",
    )
    settings = [f"{arg}={args.peek(arg)!r}" for arg in args if arg != "shaping_fn"]
    args.lose_the_rest(f"it belongs to {name}. Give it to your function in `args`")
    return [mark_place(f"the reward {name}" + (f" ({', '.join(settings)})" if settings else ""))]


def _convert_spider(owner: Keys, key: str, args: Keys) -> Entry:
    args.require("cider_coeff")
    has_spice = bool(args.number("spice_coeff", 0))
    if not (coefficient := args.number("cider_coeff", 0)):
        args.lose_the_rest(_NO_SPICE)
        owner.note(key, f"{_NO_SPICE}, so a place is marked for your own function")
        return mark_place("the reward SPICE")
    args.leave_out("spice_coeff", _NO_SPICE if has_spice else "it is 0", has_spice)
    owner.note(
        key,
        f"spider became cider, at ten times cider_coeff since its scale is 0 to 1 here. {_CIDER}",
    )
    return {"metric": "cider", "weight": tidy(10 * coefficient)}


def convert_metrics(
    entries: list[Keys], rewards: list[Entry]
) -> tuple[list[Entry | str], list[Entry]]:
    """Return the metrics and, apart, the classifiers, which onetrunk lists with the rewards."""
    metrics: list[Entry] = []
    judges: list[Entry] = []
    for entry in entries:
        args = entry.section("args")
        if read_id(entry) == "learned_reward":
            args.needless("batch_size", "onetrunk splits scoring to fit the memory")
            if (judge := _convert_classifier(args)) in rewards:
                entry.needless("id", "evaluation reports the reward, which is this learned_reward")
            elif rewards:
                entry.note("id", "learned_reward became a reward of weight 0, which is only logged")
                judges.append(judge | {"weight": 0})
            else:
                judges.append(judge)
        elif (found := _convert_metric(entry, args)) and all(metric in metrics for metric in found):
            entry.needless("id", f"an earlier entry gives the same as {read_id(entry)}")
        else:
            metrics += [metric for metric in found if metric not in metrics]
    names = [metric.get("name") for metric in metrics]
    for at, metric in enumerate(metrics):
        if "name" in metric and metric["name"] in names[:at]:
            metric["name"] += f"_{at}"
    return [m["metric"] if m.keys() == {"metric"} else m for m in metrics], judges


def _convert_metric(entry: Keys, args: Keys) -> list[Entry]:
    name = read_id(entry)
    if ":" in name:
        return [wrap_own_class(entry, "Metric")]
    if name == "rouge":
        _note_single_reference(args)
        return [{"metric": kind} for kind in _ROUGES.values()]
    if name == "diversity":
        entry.note("id", "diversity became distinct1 to distinct3, without its other figures")
        return [{"metric": f"distinct{n}"} for n in (1, 2, 3)]
    if name == "causal_perplexity":
        entry.note(
            "id",
            "causal_perplexity is of each row's completion, given its prompt. Remove the metric "
            "if your rows have only prompts",
        )
        args.lose_the_rest("perplexity reads each row on its own, with the policy's tokenizer")
        return [{"metric": "perplexity"}]
    if name == "cider":
        entry.note("id", f"cider is on a scale of 0 to 1, and so a tenth of RL4LMs'. {_CIDER}")
        return [{"metric": name}]
    if name == "bleu_totto":
        entry.note(
            "id",
            "bleu_totto became BLEU in lower case, without Moses' detokenizer and without figures "
            "for the overlap and non-overlap subsets",
        )
        return [{"metric": "bleu", "name": name, "lowercase": True}]
    if name in ("summaCZS", "summaCConv"):
        return [convert_summac(name, entry, args)]
    if found := _convert_shared(name, entry, "id", args):
        return [found]
    entry.note("id", f"the metric {name} is not supported, and is left out")
    args.lose_the_rest(f"it belongs to {name}")
    return []


def _convert_shared(name: str, owner: Keys, key: str, args: Keys) -> Entry | None:
    match name:
        case "ter" | "chrf":
            return {"metric": name}
        case "meteor":
            owner.note(key, "meteor needs WordNet (python -m nltk.downloader wordnet)")
            return {"metric": name}
        case "bleu":
            return {"metric": "bleu", "tokenize": "none"}  # RL4LMs splits at white space
        case "sacre_bleu":
            return drop_empty(metric="bleu", name=name, tokenize=args.text("tokenize", None))
        case "rouge_l_max":
            owner.note(key, "rouge_l_max became rougeL, the F1 against the best reference")
            args.lose_the_rest("rougeL has no such option")
            return {"metric": "rougeL", "name": name, "stem": args.switch("stemming", True)}
        case "bert_score":
            model = _ENCODERS.get(args.text("language", "en").lower(), _MULTILINGUAL)
            owner.note(key, "bert_score needs a package (pip install bert-score) and an encoder")
            return drop_empty(metric="bertscore", model=model)
        case "bleurt":
            return convert_bleurt(owner, key, args)
        case "parent" | "parent_totto":
            owner.note(
                key,
                "PARENT gives its F1 over all rows, and no figures for subsets. Rows with fewer "
                "than three references get no <null> for the rest, so they can score lower",
            )
            return {"metric": "parent", "source": "raw_table"}
        case "increasing_numbers":
            least = args.count("min_tokens", _MIN_TOKENS, least=0)
            # Without `args`, a flag can still put another function in its place.
            own = None if least == _MIN_TOKENS else {"min_tokens": least}
            return drop_empty(function=f"{_FUNCTIONS}:{name}", args=own)
        case "sentences_with_dates" | "dates":
            return {"function": f"{_FUNCTIONS}:sentences_with_dates"}
    return None


def _note_single_reference(args: Keys) -> None:
    is_loss = args.switch("use_single_ref", True)
    args.leave_out("use_single_ref", "ROUGE takes the best of a row's references", is_loss)


def _convert_classifier(args: Keys) -> Entry:
    args.require("model_name", "label_ix")
    return drop_empty(
        model=args.text("model_name", ""),
        label=args.count("label_ix", 0, least=0),
        template=None if args.switch("include_prompt_for_eval", True) else "{completion}",
    )
