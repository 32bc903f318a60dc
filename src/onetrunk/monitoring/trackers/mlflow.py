"""A run in MLflow. A client of its own leaves the script's active run and address alone."""

import json
import os
import re
import time
import zlib
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import mlflow
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException
from sqlalchemy import URL

from onetrunk.monitoring.config import MlflowConfig
from onetrunk.monitoring.redact import flatten
from onetrunk.monitoring.trackers.group import PROJECT, LoggedStep, Start

_LONGEST_NAME, _LONGEST_VALUE = 240, 6000
_openings = count()


class MlflowTracker:
    def __init__(self, config: MlflowConfig, start: Start) -> None:
        is_own = _is_in_run_folder(config)
        uri = _make_store_uri(start.folder) if is_own else config.uri
        self._client = client = mlflow.MlflowClient(uri)
        name = config.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or PROJECT
        experiment = self._experiment(name, start.folder if is_own else None)
        run = self._find_earlier_run(start.identity.get("id"), experiment) or client.create_run(
            experiment
        )
        self._id = run.info.run_id
        self.identity: dict[str, Any] = {"id": self._id}
        client.update_run(self._id, "RUNNING", config.run_name or start.folder.name)
        self._log_settings(start.settings, run.data.params)
        # MLflow would keep both values of a step that is sent twice.
        self._stored = {
            (key, metric.step)
            for key in run.data.metrics
            for metric in client.get_metric_history(self._id, key)
        }

    @staticmethod
    def check(config: MlflowConfig) -> None:
        if not _is_in_run_folder(config):
            mlflow.MlflowClient(config.uri).get_experiment_by_name(PROJECT)

    def send(self, steps: Sequence[LoggedStep]) -> None:
        now = int(time.time() * 1000)
        metrics = [
            Metric(key, value, now, number)
            for number, figures in steps
            for name, value in figures.items()
            if (key := _escape_name(name), number) not in self._stored
        ]
        for at in range(0, len(metrics), 1000):  # each is stored whole or not at all
            batch = metrics[at : at + 1000]
            self._client.log_batch(self._id, batch, synchronous=True)
            self._stored.update((metric.key, metric.step) for metric in batch)

    def close(self, failed: bool) -> None:
        self._client.set_terminated(self._id, "FAILED" if failed else "FINISHED")

    def _experiment(self, name: str, folder: Path | None) -> str:
        if found := self._client.get_experiment_by_name(name):
            return found.experiment_id
        artifacts = None if folder is None else (folder / "mlflow" / "artifacts").as_uri()
        try:
            return self._client.create_experiment(name, artifacts)
        except MlflowException:  # another run of a sweep may have been faster
            if found := self._client.get_experiment_by_name(name):
                return found.experiment_id
            raise

    def _find_earlier_run(self, run_id: str | None, experiment: str) -> Run | None:
        """Find the run to resume, unless it was deleted or the config now names another place."""
        try:
            run = self._client.get_run(run_id) if run_id else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        is_usable = run and run.info.lifecycle_stage == "active"
        return run if run and is_usable and run.info.experiment_id == experiment else None

    def _log_settings(self, settings: Mapping[str, Any], stored: Mapping[str, str]) -> None:
        """Log settings as parameters. Those cannot change, so a resume's changes become tags."""
        params, tags = [], []
        for name, value in flatten(settings):
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            key, text = _escape_name(name), text[:_LONGEST_VALUE]
            if key not in stored:
                params.append(Param(key, text))
            elif stored[key] != text:
                tags.append(RunTag(f"resumed.{key}", text))
        self._client.log_batch(self._id, params=params, tags=tags, synchronous=True)


def _is_in_run_folder(config: MlflowConfig) -> bool:
    return config.uri is None and not mlflow.is_tracking_uri_set()


def _make_store_uri(folder: Path) -> str:
    """Make the address of the run folder's own database.

    MLflow keeps an address's connections open for good, even once `--overwrite` has removed the
    file. A timeout that differs a little makes each opening another address.
    """
    database = folder / "mlflow" / "mlflow.db"
    database.parent.mkdir(exist_ok=True)
    query = {"timeout": f"30.{next(_openings):06}"}
    return URL.create("sqlite", database=database.as_posix(), query=query).render_as_string()


def _escape_name(name: str) -> str:
    """Replace the signs that MLflow refuses, adding a checksum to keep such names apart."""
    parts = re.sub(r"[^\w./ -]", "_", name)[: _LONGEST_NAME - 9].split("/")
    plain = "/".join(part if part.strip(". ") else "_" for part in parts)
    return name if plain == name else f"{plain}-{zlib.crc32(name.encode()):08x}"
