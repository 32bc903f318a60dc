"""The flags and variables with which a run starts its server."""

import os

import torch

from onetrunk.engine.policy import Policy
from onetrunk.model.network.anatomy import is_multimodal
from onetrunk.sampling.config import SamplerConfig
from onetrunk.sampling.vllm.process import PLUGIN

LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # that vLLM can make room for


def list_flags(
    config: SamplerConfig, policy: Policy, lora_rank: int | None, least_length: int
) -> list[str]:
    peaks, source = policy.budget.forecast.peaks, policy.source
    texts = [sampling.texts for sampling in policy.job.samplings]
    longest, is_cpu = max(own.extent.longest for own in texts), policy.device.type == "cpu"
    flags: dict[str, object] = {
        "served-model-name": "policy",
        "dtype": str(policy.numerics.dtype).removeprefix("torch."),
        "max-model-len": max(longest, least_length),
        "logprobs-mode": "processed_logprobs",
        "generation-config": "vllm",  # not the model's own defaults
        "tensor-parallel-size": len(config.devices or [0]),
        "worker-extension-cls": f"{PLUGIN}.Worker",
    }
    if lora_rank:
        flags["max-lora-rank"] = min(rank for rank in LORA_RANKS if rank >= lora_rank)
    if peaks.shares_with_server or is_cpu:  # or it claims nearly all memory
        flags["kv-cache-memory-bytes"] = peaks.server_cache
    if peaks.shares_with_server:
        total = torch.cuda.get_device_properties(policy.device).total_memory
        flags["gpu-memory-utilization"] = round(peaks.server_bytes / total, 3)
        # A recurrent model refuses to start with more rows than its cache has states.
        each = longest if policy.job.model.recurrent_state else 1
        rows = min(policy.plan.sampling_tokens // each, max(own.rows for own in texts))
        flags["max-num-seqs"] = max(rows, 1)
    switches = {
        "enable-lora": lora_rank,
        "enable-sleep-mode": peaks.shares_with_server,
        "enforce-eager": is_cpu,
        "language-model-only": is_multimodal(source.config),
        "trust-remote-code": source.settings.load_kwargs.get("trust_remote_code"),
    }
    own = [f"--{name}={value}" for name, value in flags.items()]
    return [*own, *(f"--{name}" for name, is_on in switches.items() if is_on), *config.flags]


def list_variables(config: SamplerConfig, device: torch.device) -> dict[str, str]:
    if device.type == "cpu":
        return {"VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    numbers = config.devices or [device.index or 0]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [visible.split(",")[number] if visible else str(number) for number in numbers]
    return {"CUDA_VISIBLE_DEVICES": ",".join(names)}
