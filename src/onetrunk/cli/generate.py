"""`onetrunk generate`."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from onetrunk.cli.arguments import Changes
from onetrunk.core.errors import UsageError

if TYPE_CHECKING:
    from onetrunk.cli.inference import InferenceSettings


def generate(
    model: str,
    /,
    *prompts: str,
    checkpoint: str | None = None,
    chat: bool | None = None,
    changes: Changes = (),
) -> None:
    """Try a run or a model.

    A run's template and generation settings apply. Flags change them, as in
    `--generation.temperature 0`.

    Parameters
    ----------
    model
        A run folder, a model folder or a hub id.
    prompts
        Each is answered on its own. With none, standard input is the prompt, unless the run's
        environment gives its own.
    checkpoint
        Which of a run's models: `model`, `best`, the checkpoint of a step, or the `last` of those.
        By default, its newest weights.
    chat
        Send each prompt as a user's message. Short for `--data.chat`.
    """
    from onetrunk.cli import inference
    from onetrunk.engine.ranks.environment import require_one_process
    from onetrunk.monitoring.terminal import plain_console, print_line

    require_one_process("generate")
    if chat is not None:
        changes = (*changes, f"data.chat={str(chat).lower()}")
    flags = inference.to_flags(changes, inference.GENERATING_KEYS)
    with inference.open_candidates([model], checkpoint, flags) as (candidate,):
        texts, run = prompts, candidate.run
        has_factory = any(change.startswith("environment.factory") for change in changes)
        if not (texts or has_factory or (run and run["data"]["train"] is None)):
            if sys.stdin.isatty():
                raise UsageError("Give a prompt: onetrunk generate MODEL PROMPT...")
            texts = (sys.stdin.read().removesuffix("\n"),)
        shared = inference.shared_sections([run] if run else [], texts or None)
        shared["data"].pop("prepare", None)
        settings = inference.load_settings(candidate, shared, flags)
        inference.require_trusted([candidate], settings)
        completions = _complete(model, texts, settings)
    print_line(plain_console(), "\n\n".join(text.strip() for text in completions))


def _complete(label: str, prompts: Sequence[str], settings: "InferenceSettings") -> list[str]:
    """Format the prompts as in the run's training, and sample as in its evaluation."""
    from onetrunk.cli.inference import check_guidance, load_policy, plan_budget, policy_job
    from onetrunk.data.columns.reading import Purpose, make_blank_rows, read_rows
    from onetrunk.data.config import RowsConfig
    from onetrunk.data.tokens.prompts import PromptEncoder
    from onetrunk.engine.ranks.tokens import tokenise_prompts
    from onetrunk.model.loading.generator import GeneratorSource
    from onetrunk.monitoring.terminal import format_transcript
    from onetrunk.sampling.episodes.environments import Environments
    from onetrunk.sampling.episodes.runner import make_runner
    from onetrunk.sampling.local import check_stop_ids
    from onetrunk.scoring.evaluation.responses import respond, sampling_for
    from onetrunk.training.text_format import settle_for_use

    source, generation = GeneratorSource(settings.model), settings.evaluation_generation
    if source.is_stored_classifier:
        raise UsageError(f"{label} is a reward model or a classifier, which generates no text.")
    check_stop_ids("generation", generation, source)
    check_guidance(generation, [source])

    items = list(prompts)
    bare = RowsConfig(train=items or None, strip=settings.data.strip)
    purpose: Purpose = "episodes" if settings.environment else "prompts"
    rows = (
        read_rows("PROMPT", items, bare, purpose) if items else make_blank_rows("PROMPT", 1, bare)
    )
    data = settle_for_use(settings.data, source, rows)
    environments = Environments(settings.environment, [rows]) if settings.environment else None
    episodes = make_runner(environments, data, source, generation.max_new_tokens)
    encoder = episodes or PromptEncoder(data, source, generation.max_new_tokens)
    encoded = tokenise_prompts(rows, encoder, cache=False)
    sampling = sampling_for(encoded, generation, None, source.vocabulary, episodes)
    budget = plan_budget(replace(policy_job(source), held_out_responses=sampling), settings)
    policy = load_policy(source, budget)
    responses = respond(policy, encoded, generation, settings.run.seed, episodes=episodes)
    if environments is None or responses.episodes is None:
        return responses.samples.completions
    environments.close()
    return [
        format_transcript([*([] if items else own.prompt.row["prompt"]), *own.messages])
        for own in responses.episodes
    ]
