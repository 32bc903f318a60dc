"""A workload's sampling in vLLM, without an adapter. It needs requirements-vllm.txt on a CPU."""

import os
import time
from pathlib import Path
from typing import Any

from benchmarks.job import THREADS, Step, serve
from benchmarks.workloads import Workload

_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": str(THREADS),
}
_CACHE_BYTES = 2**30  # room for all the rows at once


def run(workload: Workload, chats: list[Any], steps: int, _folder: Path) -> list[Step]:
    from vllm import LLM, SamplingParams

    engine = LLM(
        workload.model,
        dtype="float32",
        enforce_eager=True,
        generation_config="vllm",
        max_model_len=workload.prompt_tokens + workload.new_tokens,
        max_num_seqs=workload.rollouts,
        kv_cache_memory_bytes=_CACHE_BYTES,
    )
    settings = SamplingParams(
        n=workload.samples_per_prompt, max_tokens=workload.new_tokens, logprobs=0
    )
    measured = []
    for _ in range(steps):
        engine.reset_prefix_cache()  # as after new weights
        start = time.perf_counter()
        answers = engine.chat(chats, settings, use_tqdm=False)
        seconds = time.perf_counter() - start
        tokens = sum(len(sample.token_ids) for answer in answers for sample in answer.outputs)
        measured.append(Step(seconds, response_tokens=tokens, sampling_seconds=seconds))
    return measured


if __name__ == "__main__":
    os.environ |= _ENVIRONMENT
    serve(run)
