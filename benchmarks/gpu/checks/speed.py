"""A fast path changes how long a step takes, and nothing else."""

import time

import torch

from benchmarks.gpu import jobs
from benchmarks.gpu.models import Shape
from benchmarks.gpu.records import Findings
from onetrunk import Trainer
from onetrunk.sampling.base import Generations, Request
from onetrunk.sampling.local import LocalSampler


def same(key: str, precision: str, shape: Shape, findings: Findings) -> None:
    off, on = (_greedy(key, is_on, precision, shape, findings) for is_on in (False, True))
    gaps, parted = [], 0
    for row, tokens in enumerate(zip(off.responses, on.responses, strict=True)):
        agree = [ours == theirs for ours, theirs in zip(*tokens, strict=False)]
        # Where rounding tips a near-tie, the two log-probs are still close. Later ones are not.
        end = len(agree) if all(agree) else agree.index(False) + 1
        gaps.append(on.logprobs[row, :end] - off.logprobs[row, :end])
        parted += tokens[0] != tokens[1]
    findings.at_most("logprob_gap", torch.cat(gaps).abs().max().item(), jobs.GAPS[precision])
    findings.note(rows=len(gaps), parted_rows=parted)
    if precision == "fp32":  # in 16 bits, rounding tips some draws
        findings.require(not parted, f"{parted} rows have other greedy tokens")
        ratio = findings.figures["grad_norm_on"] / findings.figures["grad_norm_off"]
        findings.at_most("grad_norm_error", abs(ratio - 1), 1e-3)


def _greedy(key: str, is_on: bool, precision: str, shape: Shape, findings: Findings) -> Generations:
    """Of the weights as they start. It then trains, for the timings."""
    name, start = "on" if is_on else "off", time.perf_counter()
    trainer = Trainer(
        jobs.online(
            shape,
            model=jobs.on_device("llama", shape) | {"precision": precision},
            generation={"max_new_tokens": 32, "min_new_tokens": 16},
            optimizer={"lr": 1e-4},
            speed={key: is_on},
        )
    )
    drawn = trainer.generate()
    requests = [Request(prompt, 0) for prompt in drawn.sequences.prompts]
    generation = trainer.config.generation.model_copy(update={"temperature": 0})
    greedy = LocalSampler(jobs.runner(trainer), generation).sample(requests)
    findings.note(**{f"grad_norm_{name}": jobs.stepped(findings, trainer)["grad_norm"]})
    warming = time.perf_counter() - start
    later = [jobs.stepped(findings, trainer) for _ in range(2)]
    findings.note(**{name: jobs.seconds_of(later[-1]) | {"seconds_to_warm_up": warming}})
    # A graph that had kept earlier weights would sample from another policy than the one trained.
    gap = torch.tensor([metrics["sampler_gap"] for metrics in later]).max().item()
    findings.at_most(f"sampler_gap_{name}", gap, jobs.GAPS[precision])
    state = trainer.fast_paths.get(key)
    findings.require(bool(state) == is_on, f"with speed.{key} {name}, fast_paths says {state}")
    return greedy


def shared(precision: str, shape: Shape, findings: Findings) -> None:
    """Tokens that were drawn from a shared cache have the log-probs that the update finds."""
    trainer = Trainer(
        jobs.online(
            shape,
            model=jobs.on_device("llama", shape) | {"precision": precision, "lora": {"rank": 4}},
            method={"rollouts": 16, "samples_per_prompt": 4, "batch_size": 16},
            memory={"head_tokens": 16},  # the head is frozen, so its gradient comes with each chunk
        )
    )
    gap = torch.tensor([jobs.stepped(findings, trainer)["sampler_gap"] for _ in range(2)]).max()
    findings.at_most("sampler_gap", gap.item(), jobs.GAPS[precision])
    paths = trainer.fast_paths
    findings.require(
        paths.get("shared_cache", False) and all(paths.values()), f"fast paths: {paths}"
    )
