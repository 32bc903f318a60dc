"""Planning for a model that is only used, and loading it."""

from collections.abc import Sequence
from dataclasses import replace

from onetrunk.cli.inference.settings import Use
from onetrunk.core.errors import UsageError
from onetrunk.engine.config import OptimizerConfig
from onetrunk.engine.memory.budget import Budget
from onetrunk.engine.memory.hardware import default_device, hardware_for
from onetrunk.engine.memory.job import Job
from onetrunk.engine.memory.planner import Planner
from onetrunk.engine.memory.verdict import PlanReport
from onetrunk.engine.policy import Policy
from onetrunk.model.footprint.generator import GeneratorFootprint
from onetrunk.model.loading.generator import GeneratorSource
from onetrunk.model.network.trunk import Roles, has_q_heads
from onetrunk.sampling.config import GenerationConfig


def policy_job(source: GeneratorSource) -> Job:
    numerics = source.settings.numerics(default_device())
    return Job(GeneratorFootprint(source, None, numerics, has_q_heads(source)))


def check_guidance(generation: GenerationConfig, sources: Sequence[GeneratorSource]) -> None:
    if generation.guidance != 1 and not any(map(has_q_heads, sources)):
        raise UsageError("generation.guidance weighs the Q heads that only ilql's models have.")


def budget_for(job: Job, use: Use) -> Budget:
    job, hardware = replace(job, speed=use.speed), hardware_for(use.memory, default_device())
    return Budget(PlanReport(Planner(job, use.memory, hardware).best()).required())


def load_policy(source: GeneratorSource, budget: Budget) -> Policy:
    with budget.unsplittable("while loading"):
        needs = Roles(trains=False, q_heads=has_q_heads(source))
        return Policy(source, needs, OptimizerConfig(), budget)
