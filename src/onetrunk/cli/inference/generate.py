"""`onetrunk generate`."""

from collections.abc import Sequence
from dataclasses import replace

from onetrunk.cli.inference import settings
from onetrunk.cli.inference.candidates import open_candidates
from onetrunk.cli.inference.loading import budget_for, check_guidance, load_policy, policy_job
from onetrunk.cli.inference.settings import Candidate
from onetrunk.core.errors import UsageError
from onetrunk.data.columns.reading import read_rows
from onetrunk.data.config import RowsConfig
from onetrunk.data.tokens.prompts import PromptEncoder
from onetrunk.data.tokens.text_format import StoredFormat
from onetrunk.engine.ranks.tokens import tokenise_prompts
from onetrunk.model.loading.generator import GeneratorSource
from onetrunk.sampling.local import check_stop_ids
from onetrunk.scoring.evaluation.responses import respond, sampling_for


def generate(
    model: str,
    prompts: Sequence[str],
    checkpoint: str | None,
    chat: bool | None,
    changes: Sequence[str],
) -> list[str]:
    flags = settings.flags_for(changes, settings.GENERATING_KEYS)
    with open_candidates([model], checkpoint, flags) as (candidate,):
        return _answers(candidate, prompts, chat, flags)


def _answers(
    candidate: Candidate, prompts: Sequence[str], chat: bool | None, flags: Sequence[str]
) -> list[str]:
    """Prompts are written out as in the run's training, and answered as in its evaluation."""
    shared = settings.shared_sections([candidate.run] if candidate.run else [], prompts)
    use = settings.settings_for(candidate, shared, flags)
    source, generation = GeneratorSource(use.model), use.evaluation_generation
    if source.is_stored_classifier:
        raise UsageError(
            f"{candidate.label} is a reward model or a classifier, which generates no text."
        )
    check_stop_ids("generation", generation, source)
    check_guidance(generation, [source])

    if chat is None:
        stored = StoredFormat.kept_by(source.tokenizer) or StoredFormat()
        could_chat = bool(source.tokenizer.chat_template) and use.data.template is None
        chat = could_chat and stored.prompts != "text"
    items = [[{"role": "user", "content": text}] if chat else text for text in prompts]
    rows = read_rows("PROMPT", items, RowsConfig(train=items, strip=use.data.strip), "prompts")
    encoded = tokenise_prompts(
        rows, PromptEncoder(use.data, source, generation.max_new_tokens), cache=False
    )
    sampling = sampling_for(encoded, generation, None, source.vocabulary)
    budget = budget_for(replace(policy_job(source), held_out_responses=sampling), use)
    responses = respond(load_policy(source, budget), encoded, generation, use.run.seed)
    return responses.samples.completions
