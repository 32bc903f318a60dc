"""Evaluating a policy: its loss on given responses, and the scores of its own."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from onetrunk.core.errors import UsageError
from onetrunk.core.types import Prompt, Sequences
from onetrunk.data.columns.table import Rows
from onetrunk.data.config import DataConfig
from onetrunk.data.tokens.demonstrations import DemonstrationEncoder, has_lesson
from onetrunk.data.tokens.prompts import PromptEncoder
from onetrunk.data.tokens.table import TokenTable
from onetrunk.engine.memory.job import Job, Sampling, Texts
from onetrunk.engine.policy import Policy
from onetrunk.engine.ranks.tokens import tokenise_once, tokenise_prompts
from onetrunk.model.loading.generator import GeneratorSource
from onetrunk.sampling.config import GenerationConfig, MaskConfig
from onetrunk.sampling.episodes.environments import Environments
from onetrunk.sampling.episodes.runner import list_transcripts, make_runner, release
from onetrunk.sampling.local import check_stop_ids
from onetrunk.sampling.vllm.server import Server
from onetrunk.scoring.evaluation.config import EvaluationConfig
from onetrunk.scoring.evaluation.decoding import describe_decoding
from onetrunk.scoring.evaluation.repeats import Passing, by_row
from onetrunk.scoring.evaluation.responses import Responses, respond, sampling_for
from onetrunk.scoring.evaluation.result import Evaluation, Sample
from onetrunk.scoring.evaluation.scorers import EvalScorers
from onetrunk.scoring.metrics.measurement import Measurement

_LARGEST_EXPONENT = 700  # exp overflows beyond it
_DEFAULTS = EvaluationConfig()

# Their values for single rows would only repeat what a sample shows.
_NOT_IN_SAMPLES = ("kl", "entropy", "response_tokens", "truncated")

# Gets all the responses as tokens, under any decoding, and returns a method's own figures.
Probe = Callable[[Sequences], Mapping[str, Measurement]]


class PolicyEvaluator:
    """Evaluates a policy on held-out rows, which it checks before any weights load."""

    def __init__(
        self,
        rows: Rows,
        eval_scorers: EvalScorers,
        source: GeneratorSource,
        data: DataConfig,
        generation: GenerationConfig,
        seed: int,
        *,
        loss: bool = False,
        samples: bool = False,
        mask: MaskConfig | None = None,
        environments: Environments | None = None,
        probe: Probe | None = None,
        config: EvaluationConfig = _DEFAULTS,
    ) -> None:
        self._group = config.samples
        self._passing = Passing(config, eval_scorers.scores)
        self._decoding = describe_decoding(dict(generation), dict(config), mask is not None)
        self._probe = probe
        self._rows = rows
        self._eval_scorers = eval_scorers
        self._generation = generation
        self._seed = seed
        self._mask = mask
        self._vocabulary = source.vocabulary
        self._demonstrations: TokenTable | None = None
        new_tokens = generation.max_new_tokens
        self._episodes = make_runner(environments, data, source, new_tokens)
        if environments and eval_scorers.reads_environments:
            environments.are_read = True
        self.prompts: list[Prompt] = []
        if eval_scorers.perplexities and not any(map(has_lesson, rows)):
            raise UsageError(
                f"evaluation.metrics: perplexity is of each row's completion, and {rows.key} has "
                "prompts only. Remove the metric, or name the column in data.columns."
            )
        if loss or eval_scorers.perplexities:
            encoder = DemonstrationEncoder(data, source)
            self._demonstrations = tokenise_once(rows, encoder, data.cache)
        if eval_scorers.reads_completions or samples or probe or self._group > 1:
            without = [index for index, row in enumerate(rows) if "prompt" not in row]
            if without and not environments:
                raise UsageError(
                    f"{rows.place(without[0])}: evaluation needs a prompt to respond to, "
                    "and this row is plain text. Only perplexity applies to it."
                )
            check_stop_ids("evaluation.generation", generation, source)
            prompt_encoder = self._episodes or PromptEncoder(data, source, new_tokens)
            self.prompts = tokenise_prompts(rows, prompt_encoder, data.cache)

    @property
    def sampling(self) -> Sampling | None:
        """The planner's view of the responses, if there are any."""
        if not self.prompts:
            return None
        settings = self._generation, self._mask, self._vocabulary, self._episodes, self._group
        return sampling_for(self.prompts, *settings)

    def added_to(self, job: Job) -> Job:
        table = self._demonstrations
        texts = None if table is None else Texts(len(table), table.extent)
        return replace(job, held_out_responses=self.sampling, held_out_texts=texts)

    def __call__(self, policy: Policy, server: Server | None = None) -> Evaluation:
        evaluation = Evaluation({}, [], len(self._rows))
        if self.prompts:
            evaluation = self._score_responses(policy, server)
        if self._demonstrations is None:
            return evaluation
        loss = _measure_loss(policy, self._demonstrations)
        perplexities = dict.fromkeys(self._eval_scorers.perplexities, _to_perplexity(loss))
        return evaluation.with_figures({"loss": loss} | perplexities)

    def _score_responses(self, policy: Policy, server: Server | None) -> Evaluation:
        group = self._group
        settings = self._generation, self._seed, self._mask, server, self._episodes, group
        responses = respond(policy, self.prompts, *settings)
        scores, others = self._eval_scorers.measure(responses.samples), dict(responses.measurements)
        if self._probe:
            others |= self._probe(responses.sequences)
        release(responses.episodes)
        found = {name: by_row(own, group) for name, own in scores.items()}
        found |= self._passing.measure(scores)
        found |= {name: by_row(own, group) for name, own in others.items()}
        samples = _list_samples(responses, scores | others, group)
        return Evaluation(found, samples, len(self._rows), self._decoding, responses.sequences)


def _list_samples(responses: Responses, found: dict[str, Measurement], group: int) -> list[Sample]:
    columns: dict[str, Sequence[Any]] = {
        "prompt": [row["prompt"] for row in responses.samples.rows],
        "completion": responses.samples.completions,
        "finished": responses.finished,
        **list_transcripts(responses.episodes),
    } | {
        name: own.per_sample
        for name, own in found.items()
        if own.per_sample and name not in _NOT_IN_SAMPLES and not name.startswith("ended/")
    }
    if group > 1:
        columns["draw"] = [at % group for at in range(len(responses.finished))]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _measure_loss(policy: Policy, table: TokenTable) -> Measurement:
    """Measure the loss in nats a token, over all the tokens that carry one."""
    owned = [(row, text) for row, example in enumerate(table) for text in example]
    nats, tokens = [0.0] * len(table), [0] * len(table)
    losses = (-policy.all_totals([[text] for _, text in owned])[:, 0]).tolist()
    for (row, text), loss in zip(owned, losses, strict=True):
        nats[row] += loss
        tokens[row] += text.labels
    return Measurement.ratio(nats, tokens)


def _to_perplexity(loss: Measurement) -> Measurement:
    assert loss.statistics is not None
    return Measurement.of_sums(
        loss.statistics, lambda sums: math.exp(min(sums[0] / sums[1], _LARGEST_EXPONENT))
    )
