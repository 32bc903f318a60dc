"""Planning for a model that is only used, and loading it."""

from onetrunk.model.generator import GeneratorSource
from onetrunk.model.generator_footprint import GeneratorFootprint
from onetrunk.model.trunk import Needs
from onetrunk.runtime.budget import Budget
from onetrunk.runtime.config import OptimizerConfig
from onetrunk.runtime.hardware import default_device, hardware_for
from onetrunk.runtime.job import Job
from onetrunk.runtime.planner import Planner
from onetrunk.runtime.verdict import Verdict
from onetrunk.trainees.policy import Policy
from onetrunk.using.settings import Use


def policy_job(source: GeneratorSource) -> Job:
    return Job(GeneratorFootprint(source, None, source.settings.numerics(default_device())))


def budget_for(job: Job, use: Use) -> Budget:
    hardware = hardware_for(use.memory, default_device())
    return Budget(Verdict(Planner(job, use.memory, hardware).best()).required())


def loaded_policy(source: GeneratorSource, budget: Budget) -> Policy:
    with budget.unsplittable("while loading"):
        return Policy(source, Needs(trains=False), OptimizerConfig(), budget)
