"""On one device, tensors are where and of the type they should be, and the numbers are right."""

from typing import Any

import torch

from benchmarks.gpu import jobs, models, plain
from benchmarks.gpu.records import Findings
from onetrunk import Trainer
from onetrunk.engine.memory.hardware import default_device

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def placement(family: str, findings: Findings) -> None:
    """NLPO with a reward model, which has every kind of network, through a checkpoint."""
    config = jobs.online(
        model={"name": models.stored(family), "precision": "fp32"},
        method={"name": "nlpo", "mask": {"top_k": 100, "refresh_every": 1}},
        rewards=[jobs.small_ids, {"model": models.stored("judge")}],
        run={"dir": f"placement-{family}", "keep_checkpoints": 1},
    )
    trainer = Trainer(config)
    start = jobs.trained(trainer)
    _require_fast_paths(findings, trainer)
    plain.compare_sampling(findings, trainer, family, "fp32")
    trainer.checkpoint()
    trainer.close()
    resumed = Trainer(config, resume=True)
    for each in (trainer, resumed):
        jobs.stepped(findings, each)
        for part, tensors in _tensors(each).items():
            places = {tensor.device for tensor in tensors}
            findings.require(places == {default_device()}, f"the {part} is on {places}")
    resumed.close()
    apart = jobs.distance(jobs.trained(resumed), jobs.trained(trainer), start)
    findings.at_most("resumed_distance", apart, 0.01)
    plain.compare_learning(findings, family, "fp32")


def mixed(precision: str, family: str, findings: Findings) -> None:
    """With frozen and trained weights side by side, and then with all of them trained."""
    model = {"name": models.stored(family), "precision": precision, "top_layers": 1}
    # In fp16, this gradient overflows at the first loss scale, by a wide margin.
    large = {"score_scaling": "none", "unfinished_penalty": 4000}
    trainer = Trainer(jobs.online(model=model, method=large))
    _require_fast_paths(findings, trainer)
    plain.compare_sampling(findings, trainer, family, precision)
    for trains, dtype in ((True, torch.float32), (False, _DTYPES[precision])):
        found = {w.dtype for w in trainer.model.parameters() if w.requires_grad == trains}
        findings.require(found == {dtype}, f"weights that should be {dtype} are {found}")
    if precision == "fp16":
        scale = jobs.runner(trainer).engine.state_dict()["loss_scale"]["value"]
        findings.at_most("loss_scale", scale, 2**13)
    plain.compare_learning(findings, family, precision)


def _require_fast_paths(findings: Findings, trainer: Trainer) -> None:
    findings.note(fast_paths=trainer.fast_paths)
    off = [name for name, is_on in trainer.fast_paths.items() if not is_on]
    findings.require(not off, f"these fast paths are off: {', '.join(off)}")


def _tensors(trainer: Trainer) -> dict[str, list[Any]]:
    runner, (judge,) = jobs.runner(trainer), trainer._training._scorer.scorer_models
    return {
        "network": [*runner.network.parameters(), *runner.network.buffers()],
        "optimizer's state": list(runner.engine.state_dict()["optimizer"].values()),
        "reward model": list(judge._classifier.parameters()),
    }
