"""The config that DeepSpeed is given: the user's own settings, with the plan filled in."""

from copy import deepcopy
from math import ceil
from typing import Any

from onetrunk.engine.memory.planner import Forecast


def zero_settings(forecast: Forecast) -> dict[str, Any]:
    job, plan, hardware = forecast.job, forecast.plan, forecast.hardware
    assert job.batch is not None
    settings = deepcopy(dict(job.setup.deepspeed))
    bucket = forecast.peaks.bucket // 4
    zero = settings["zero_optimization"] = {
        "reduce_bucket_size": bucket,
        "allgather_bucket_size": bucket,
        "sub_group_size": bucket,
        # The plan has room for the block that runs and the next.
        "stage3_prefetch_bucket_size": job.model.weights.largest_block // 4,
        "stage3_max_live_parameters": (job.model.weights.outside + forecast.peaks.blocks) // 4,
        "stage3_max_reuse_distance": 0,
        "stage3_param_persistence_threshold": 0,
        **settings.get("zero_optimization", {}),
        "stage": int(plan.engine.removeprefix("zero")),
    }
    for part, key in (("optimizer", "offload_optimizer"), ("weights", "offload_param")):
        given = zero.pop(key, {})
        if part in plan.offload:
            zero[key] = {"pin_memory": not hardware.is_cpu, **given, "device": "cpu"}
    share = ceil(job.batch.rows / job.batch.group / hardware.processes)
    return settings | {
        # The engine is told which pass is a batch's last, since their number varies.
        "train_batch_size": share * hardware.processes,
        "train_micro_batch_size_per_gpu": share,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": 0.0,
        "zero_force_ds_cpu_optimizer": False,
    }
