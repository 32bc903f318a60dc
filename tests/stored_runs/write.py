"""Writes the runs of a new checkpoint format. Those of an earlier one are never written again.

PYTHONPATH=tests:. python tests/stored_runs/write.py
"""

import json
import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors.torch import load_file

import onetrunk
import tiny
from jobs import changed, job, killed_after
from onetrunk.engine.checkpoint import FORMAT_VERSION

_REWARDS = [{"metric": "length"}]
_JOBS = {
    "nlpo": job(
        "nlpo",
        "base",
        "lora",
        rewards=_REWARDS,
        method={"critic": "separate"},
        model={"top_layers": 1},
    ),
    "ppo": job("ppo", "base", "top_layers", rewards=_REWARDS),
    "sft": job("sft", "base"),
    "reward": job("reward", "base", "lora"),
}

target = Path(__file__).absolute().with_name(f"format-{FORMAT_VERSION}")
target.mkdir()
os.chdir(target)
tiny.model("gpt2", n_embd=8, n_head=2, n_layer=2).save_pretrained("base")
tiny.chat_tokenizer().save_pretrained("base")
for name, config in _JOBS.items():
    config = changed(config, run={"dir": name, "save_every": 3, "eval_every": 3})
    killed_after(4, config)
    with TemporaryDirectory() as folder:
        metrics = onetrunk.train(changed(config, run={"dir": folder})).metrics
        files = sorted(Path(folder, "model").rglob("*.safetensors"))
        sums = {k: v.abs().sum().item() for file in files for k, v in load_file(file).items()}
    Path(f"{name}.json").write_text(json.dumps({"metrics": metrics, "weights": sums}, indent=1))
    shutil.rmtree(f"{name}/best")  # a resume writes it again, and it would name this folder
    Path(name, ".lock").unlink()
    written = Path(name, "config.yaml")
    written.write_text(written.read_text().replace(str(target), ".."))
