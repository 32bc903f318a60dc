"""How an evaluation's figures came about, in words. The report reads this without torch."""

from collections.abc import Collection, Mapping
from typing import Any

Sections = Mapping[str, Any]


def describe_decoding(generation: Sections, evaluation: Sections, is_masked: bool = False) -> str:
    """Say how responses are generated, given the resolved `generation` of an evaluation."""
    if generation.get("beams", 1) > 1:
        parts = [f"{generation['beams']} beams"]
    elif generation["temperature"] == 0:
        parts = ["greedy"]
    else:
        parts = [f"sampled at temperature {generation['temperature']:g}"]
        parts += [f"{key} {generation[key]:g}" for key in ("top_k", "top_p") if generation.get(key)]
    if is_masked:
        parts.append("through NLPO's mask")
    if generation.get("guidance", 1) != 1:
        parts.append(f"guidance {generation['guidance']:g}")
    if (samples := evaluation.get("samples", 1)) > 1:
        parts.append(f"{samples} samples a row")
    parts.append(f"up to {generation['max_new_tokens']} new tokens")
    if (score := evaluation.get("pass_score", 1)) != 1:
        parts.append(f"passing at a score of {score:g}")
    return ", ".join(parts)


def decoding_of_run(sections: Sections) -> str | None:
    """Describe the decoding in a run's config.yaml, if the run has any."""
    evaluation, mask = sections.get("evaluation", {}), sections.get("method", {}).get("mask")
    # The changes imply only that other keys are off, and those are then not described.
    generation = {**sections.get("generation", {}), **evaluation.get("generation", {})}
    if evaluation.get("generation", {}).get("temperature"):
        generation["beams"] = 1
    if not {"temperature", "max_new_tokens"} <= generation.keys():
        return None
    is_masked = isinstance(mask, Mapping) and mask.get("in_evaluation", False)
    return describe_decoding(generation, evaluation, is_masked)


def explain_figures(decoding: str | None, figures: Collection[str]) -> str:
    """Write the sentences that stand beside a table of these held-out figures."""
    if "response_tokens" not in figures:
        return "Nothing is decoded: the figures are of the rows' own texts."
    sentences = [f"{decoding[0].upper()}{decoding[1:]}."] if decoding else []
    if "loss" in figures or "likelihood_accuracy" in figures:
        sentences.append("Losses, perplexity and figures of pairs are of the rows' own texts.")
    return " ".join(sentences)
