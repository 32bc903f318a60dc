"""RL4LMs' BLEURT and SummaC, whose models it names in ways of its own."""

import re
from typing import Any

from onetrunk.config.importers.conversion import Keys, drop_empty

_NLI_MODELS = {
    "mnli": None,  # the default in both libraries
    "mnli-base": "microsoft/deberta-base-mnli",
    "snli-base": "boychaboy/SNLI_roberta-base",
    "snli-large": "boychaboy/SNLI_roberta-large",
    "anli": "ynie/roberta-large-snli_mnli_fever_anli_R1_R2_R3-nli",
    "vitc": "tals/albert-xlarge-vitaminc-mnli",
    "vitc-base": "tals/albert-base-vitaminc-mnli",
    "vitc-only": "tals/albert-xlarge-vitaminc",
}


def convert_bleurt(owner: Keys, key: str, args: Keys) -> dict[str, Any]:
    theirs = args.text("config_name", args.text("checkpoint", "bleurt-base-128"))
    if re.fullmatch(r"bleurt-(tiny|base|large)-(128|512)", theirs.lower()):
        model = f"Elron/{theirs.lower()}"
        change = f"bleurt reads {model}, a third party's conversion of the checkpoint"
    else:
        model = "Elron/bleurt-large-512"
        change = f"transformers cannot load {theirs}, so bleurt reads {model}, with other scores"
    owner.note(key, f"{change}, and takes the best of a row's references")
    return {"metric": "bleurt", "model": model}


def convert_summac(name: str, entry: Keys, args: Keys) -> dict[str, Any]:
    for key in ("device", "use_cache", "imager_load_cache"):
        args.needless(key, "onetrunk places the model, and reads equal sentences once")
    if args.text("granularity", "paragraph" if name == "summaCZS" else "sentence") != "sentence":
        args.note("granularity", "summac always compares single sentences")
    if name == "summaCConv":
        entry.note(
            "id",
            "summaCConv became zero-shot summac by entailment, with other scores. Its layer over "
            "histograms is left out, which RL4LMs leaves untrained unless start_file is set",
        )
        args.lose_the_rest("it belongs to summaCConv")
        return {"metric": "summac", "contradiction": False}
    for key, ours in (("op1", "max"), ("op2", "mean")):
        if args.text(key, ours) != ours:
            args.lost(key, f"summac always takes the {ours} there")
    if not args.switch("use_ent", True):
        args.lost("use_ent", "summac always counts entailment")
    change = "summaCZS became summac, which splits sentences by a rule and reads all of them"
    if contradiction := args.switch("use_con", True):
        change += ". Its scale is 0 to 1, so RL4LMs' score is twice it less 1"
    entry.note("id", change)
    model = args.choice("model_name", _NLI_MODELS, "mnli")
    return drop_empty(metric="summac", model=model, contradiction=None if contradiction else False)
