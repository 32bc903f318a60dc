"""A run in Weights & Biases."""

import json
import os
import subprocess
import sys
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import wandb

from onetrunk.monitoring.config import WandbConfig
from onetrunk.monitoring.trackers.group import PROJECT, LoggedStep, Start

_SECONDS_TO_UPLOAD = 600  # at the end. What is left stays on the disk, for `wandb sync`


class WandbTracker:
    def __init__(self, config: WandbConfig, start: Start) -> None:
        project = config.project or os.environ.get("WANDB_PROJECT") or PROJECT
        place = {"project": project, "entity": config.entity}
        is_same = all(start.identity.get(key) == value for key, value in place.items())
        run_id = (is_same and start.identity.get("id")) or uuid.uuid4().hex[:12]
        earlier = list(start.folder.glob(f"wandb/*run-*/run-{run_id}.wandb"))
        self._run = wandb.init(
            id=run_id,
            resume="allow",
            reinit="create_new",  # a run that the script has open stays the script's
            dir=start.folder,
            project=project,
            entity=config.entity,
            name=config.run_name or os.environ.get("WANDB_NAME") or start.folder.name,
            group=config.group,
            tags=config.tags or None,
            mode=config.mode,
            config=dict(start.settings),
            allow_val_change=True,
            settings=wandb.Settings(
                console="off",  # it would take over the streams, and upload each frame of them
                x_disable_meta=True,  # which has the command line, and so any secret in a flag
                finish_timeout=_SECONDS_TO_UPLOAD,
            ),
        )
        self.identity: dict[str, Any] = {"id": self._run.id, **place}
        has_server = not (self._run.offline or self._run.disabled)
        self._last = self._run.step - 1 if has_server else _last_stored(earlier)

    @staticmethod
    def check(config: WandbConfig) -> None:
        if (config.mode or os.environ.get("WANDB_MODE") or "online") == "online" and not wandb.run:
            wandb.login(verify=False)

    def send(self, steps: Sequence[LoggedStep]) -> None:
        for number, figures in steps:
            if number > self._last:  # W&B cannot replace a step
                self._run.log(dict(figures), step=number, commit=True)
                self._last = number

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


def _last_stored(files: Sequence[Path]) -> int:
    """Ask W&B's own reader for the last step stored, since a kill may have cut steps off."""
    for file in sorted(files, key=lambda file: file.stat().st_mtime_ns, reverse=True):
        reading = subprocess.run(
            [sys.executable, "-m", "wandb", "leet", "inspect", "--summary", "--json", file],
            env=os.environ | {"WANDB_MODE": "offline"},
            capture_output=True,
            check=False,
        )
        with suppress(ValueError):  # too little of it was written
            if (step := json.loads(reading.stdout).get("step") or 0) > 0:
                return step
    return 0
