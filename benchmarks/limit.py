"""The arithmetic that a step needs, and the rate at which this machine can do arithmetic."""

import platform
import re
import time
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from benchmarks.job import THREADS, Step
from benchmarks.workloads import Workload
from onetrunk.model.patches.reroute import blocks_in


def machine() -> str:
    """What the figures are measured on, in words."""
    if torch.cuda.is_available():
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    named = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    processor = named[1] if named else platform.machine()
    return f"{THREADS} threads of {processor}, torch {torch.__version__}"


def matrix_product_rate() -> float:
    """FLOP a second, at the best of several large fp32 products."""
    torch.set_num_threads(THREADS)
    device, size = ("cuda", 8192) if torch.cuda.is_available() else ("cpu", 2048)
    matrix, seconds = torch.randn(size, size, device=device), []
    for _ in range(10):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


def step_flop(workload: Workload, step: Step) -> float:
    """2 FLOP a weight a token a pass, with each prompt once and the head at responses only."""
    config = AutoConfig.from_pretrained(workload.model)
    auto = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    with torch.device("meta"):
        model = auto.from_config(config)
    head = model.get_output_embeddings().weight.numel() * step.response_tokens
    if config.is_encoder_decoder:
        reading = _weights(model.encoder.block)
        for block in model.decoder.block:  # cross-attention keys and values are made of the prompt
            attention = block.layer[1].EncDecAttention
            reading += _weights([attention.k, attention.v])
        writing = _weights([*model.encoder.block, *model.decoder.block]) - reading
        body = reading * step.prompt_tokens + writing * step.response_tokens
    else:
        body = _weights(blocks_in(model)) * (step.prompt_tokens + step.response_tokens)

    epochs = workload.update_epochs
    # Sampling, the reference, and forward and backward in each epoch, for the rows that learn.
    learning = 1 - workload.tied_prompts * workload.samples_per_prompt / workload.rollouts
    passes = (workload.method != "dpo") + (workload.kl_coef > 0)
    passes += epochs * learning * (2 if workload.lora_rank else 3)
    frozen, head_passes = 0.0, passes
    if workload.top_layers:
        frozen = body * (1 - workload.top_layers / config.num_hidden_layers)
        head_passes -= epochs  # no gradient for its weights
    if workload.critic == "separate":
        passes += 1 + 3 * epochs
    return 2 * (frozen + (body - frozen) * passes + head * head_passes)


def _weights(modules: Iterable[nn.Module]) -> int:
    return sum(parameter.numel() for module in modules for parameter in module.parameters())
