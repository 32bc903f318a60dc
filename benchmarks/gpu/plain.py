"""What plain transformers computes on the CPU in fp32, a row at a time, set against a trainer."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu import jobs, models
from benchmarks.gpu.records import Findings
from onetrunk import Trainer
from onetrunk.engine import ranks

_SHARES = {"fp32": 1e-3, "fp16": 0.01, "bf16": 0.04}  # of a loss, or of a gradient's norm


def compare_sampling(findings: Findings, trainer: Trainer, family: str, precision: str) -> None:
    """After two steps, so that a sampler or a saved model with earlier weights would show."""
    gaps = [jobs.stepped(findings, trainer)["sampler_gap"] for _ in range(2)]
    findings.at_most("sampler_gap", torch.tensor(gaps).max().item(), jobs.GAPS[precision])
    folder = trainer.save(Path(ranks.on_rank_zero(lambda: tempfile.mkdtemp(dir=".")), "model"))
    model, rollouts = _loaded(family, str(folder)), trainer.generate()
    rows = zip(rollouts.sequences.prompts, rollouts.completion_ids, strict=True)
    with torch.no_grad():
        expected = torch.cat([_logprobs(model, prompt, response) for prompt, response in rows])
    gap = rollouts.unrestricted_logprobs[rollouts.mask].cpu() - expected
    findings.at_most("gap_to_plain", gap.abs().max().item(), jobs.GAPS[precision])


def compare_learning(findings: Findings, family: str, precision: str, **sections: Any) -> None:
    """Three steps of fine-tuning. The later losses show what the optimizer did."""
    folder = models.stored(family)
    trainer = Trainer(jobs.supervised(model={"name": folder, "precision": precision}, **sections))
    examples, settings = trainer._training._examples, trainer.config.optimizer
    texts = [examples[row][0] for row in range(len(examples))]
    model, errors = _loaded(family, folder), []
    options = {key: getattr(settings, key) for key in ("lr", "betas", "eps", "weight_decay")}
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    for _ in range(3):
        optimizer.zero_grad()
        loss = -torch.cat([_logprobs(model, text.prompt, text.response) for text in texts]).mean()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), settings.max_grad_norm)
        optimizer.step()
        found = jobs.stepped(findings, trainer)
        errors.append([found["loss"] / loss.item() - 1, found["grad_norm"] / norm.item() - 1])
    worst = torch.tensor(errors).abs().amax(0).tolist()
    for name, error in zip(("loss_error", "grad_norm_error"), worst, strict=True):
        findings.at_most(name, error, _SHARES[precision])


def _loaded(family: str, folder: str) -> Any:
    return models.auto_class(family).from_pretrained(folder, dtype=torch.float32).cpu().eval()


def _logprobs(model: Any, prompt: list[int], response: list[int]) -> Tensor:
    targets = torch.tensor(response)
    if model.config.is_encoder_decoder:
        logits = model(torch.tensor([prompt]), labels=targets[None]).logits[0]
    else:
        logits = model(torch.tensor([[*prompt, *response]])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1).gather(1, targets[:, None])[:, 0]
