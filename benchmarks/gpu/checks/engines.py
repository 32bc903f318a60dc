"""Each engine samples and learns as plain transformers does."""

from benchmarks.gpu import jobs, models, plain
from benchmarks.gpu.records import Findings
from onetrunk import Trainer

ENGINES = {
    "ddp": {"engine": "ddp"},
    "fsdp": {"engine": "fsdp"},
    **{f"zero{stage}": {"zero_stage": stage} for stage in (1, 2, 3)},
}
# Engines offload by means of their own. One precision runs with that, and the other without.
_OFFLOADS = {"fsdp": ["optimizer", "weights"], "zero3": ["optimizer", "weights"]}


def trains(engine: str, precision: str, processes: int, findings: Findings) -> None:
    # Several passes a batch, so that gradients add up before they are sent.
    sections = {"distributed": ENGINES[engine], "memory": {"micro_batch_tokens": 64}}
    model = {"name": models.stored("llama"), "precision": precision, "top_layers": 1}
    trainer = Trainer(jobs.online(model=model, **sections))
    running = jobs.runner(trainer).engine.running
    findings.note(running=running, device=str(trainer.device))
    findings.require(running == (engine, processes), f"the engine reports {running}")
    plain.compare_sampling(findings, trainer, "llama", precision)
    if precision == "fp16":
        sections = jobs.changed(sections, memory={"offload": _OFFLOADS.get(engine, ["optimizer"])})
    plain.compare_learning(findings, "llama", precision, **sections)
