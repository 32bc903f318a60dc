"""The fast paths that a job has a use for under its plan."""

from typing import TypedDict

from onetrunk.core.ops import graphs
from onetrunk.engine.memory.job import Job, Plan
from onetrunk.model.footprint.generator import GeneratorFootprint


class Asked(TypedDict):
    shares_prompts: bool
    shares_cache: bool
    refills: bool
    graphs: bool


def ask_for_fast_paths(job: Job, plan: Plan, processes: int) -> Asked:
    """Say which of the paths that only some jobs need are wanted of a language model."""
    has_no_beams = any(sampling.texts.group == 1 for sampling in job.decodings)
    has_graphs = graphs.has_graphs(job.model.numerics.device)
    return {
        "shares_prompts": plan.share_prompts,
        "shares_cache": job.has_shared_cache,
        "refills": job.has_waiting_rows(plan, processes),
        "graphs": job.speed.cuda_graphs and has_graphs and has_no_beams and not plan.is_sharded,
    }


def foresee_fast_paths(job: Job, plan: Plan, processes: int) -> list[str]:
    """List the paths that a run will try. Only its weights can show whether each is exact."""
    names = ["shared_prompts"] * plan.share_prompts
    if isinstance(job.model, GeneratorFootprint):
        is_masked = job.rollouts is not None and job.rollouts.masked
        asked = ask_for_fast_paths(job, plan, processes)
        names = job.model.list_fast_paths(twin_decodes=is_masked, **asked)
    used = [name for name in names if plan.cache_frozen or not name.startswith("frozen")]
    return used + ["compile"] * job.speed.compile
