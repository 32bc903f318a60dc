"""Planning for a model that is only used, and loading it."""

from collections.abc import Sequence
from dataclasses import replace

from onetrunk.decode.config import GenerationConfig
from onetrunk.errors import UsageError
from onetrunk.model.generator import GeneratorSource
from onetrunk.model.generator_footprint import GeneratorFootprint
from onetrunk.model.trunk import Needs, has_q_heads
from onetrunk.runtime.budget import Budget
from onetrunk.runtime.config import OptimizerConfig
from onetrunk.runtime.hardware import default_device, hardware_for
from onetrunk.runtime.job import Job
from onetrunk.runtime.planner import Planner
from onetrunk.runtime.verdict import Verdict
from onetrunk.trainees.policy import Policy
from onetrunk.using.settings import Use


def policy_job(source: GeneratorSource) -> Job:
    numerics = source.settings.numerics(default_device())
    return Job(GeneratorFootprint(source, None, numerics, has_q_heads(source)))


def check_guidance(generation: GenerationConfig, sources: Sequence[GeneratorSource]) -> None:
    if generation.guidance != 1 and not any(map(has_q_heads, sources)):
        raise UsageError("generation.guidance weighs the Q heads that only ilql's models have.")


def budget_for(job: Job, use: Use) -> Budget:
    job, hardware = replace(job, speed=use.speed), hardware_for(use.memory, default_device())
    return Budget(Verdict(Planner(job, use.memory, hardware).best()).required())


def loaded_policy(source: GeneratorSource, budget: Budget) -> Policy:
    with budget.unsplittable("while loading"):
        needs = Needs(trains=False, q_heads=has_q_heads(source))
        return Policy(source, needs, OptimizerConfig(), budget)
