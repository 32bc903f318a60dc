"""Recognising the config of RL4LMs or trlX, and reading it as onetrunk's."""

import logging
import sys
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from onetrunk.config.importers.conversion import MARK, marked_places, request
from onetrunk.config.importers.rl4lms.task import convert_rl4lms
from onetrunk.config.importers.trlx.task import convert_trlx
from onetrunk.config.messages import explain
from onetrunk.config.save import QuotingDumper
from onetrunk.config.schema import Config
from onetrunk.config.yaml_loader import read_sections
from onetrunk.core.errors import UsageError

logger = logging.getLogger(__name__)

_CONVERTERS = {"RL4LMs": convert_rl4lms, "trlX": convert_trlx}
# Other files that lie beside those libraries' configs, by a key that only they have.
_NEIGHBOURS = {
    "exp_manager": "a NeMo config. NeMo trainers are not supported",
    "restore_from_path": "a NeMo config. NeMo trainers are not supported",
    "tune_config": "a trlX sweep, which is not supported. Convert the config that it varies",
    "compute_environment": "for Accelerate. Pass it to accelerate launch --config_file",
    "zero_optimization": "for DeepSpeed. Name it in distributed.deepspeed_config",
}


class _Readable(QuotingDumper):
    def ignore_aliases(self, _data: Any) -> bool:
        return True

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        is_flat = not any(isinstance(item, dict) for item in data)
        return self.represent_sequence(self.DEFAULT_SEQUENCE_TAG, data, flow_style=is_flat)


_Readable.add_representer(list, _Readable.represent_list)


def convert_file(path: str) -> str:
    """The file as an onetrunk config in YAML. What is not carried over exactly is logged."""
    raw = read_sections(Path(path))
    library = _library(raw)
    if library is None:
        _refuse_neighbours(path, raw)
        if {"model", "data", "method"} <= raw.keys():
            raise UsageError(f"{path} is already an onetrunk config. Run: onetrunk train {path}")
        raise UsageError(
            f"{path} is neither an RL4LMs task file (with the sections alg and datapool) nor a "
            "trlX config (with train, model and method)."
        )
    sections = own_sections(path, raw)
    _check(path, sections)
    header = f"# Converted from {library}.\n"
    if requests := [request(key, place) for key, place in marked_places(sections)]:
        header += f"# Before training, put your own function or data in place of each {MARK}.\n"
    for line in requests:
        logger.warning(line)
    # Elsewhere, as when Windows redirects the output, escapes keep the text whole.
    is_utf8 = (sys.stdout.encoding or "utf-8").lower() == "utf-8"
    return header + yaml.dump(
        sections, Dumper=_Readable, sort_keys=False, allow_unicode=is_utf8, width=1000
    )


def own_sections(path: str, raw: dict[str, Any]) -> dict[str, Any]:
    """The file's sections, converted if they are another library's."""
    library = _library(raw)
    if library is None:
        _refuse_neighbours(path, raw)
        return raw
    try:
        conversion = _CONVERTERS[library](raw)
    except UsageError as error:
        raise UsageError(f"{path}, read as a config of {library}: {error}") from None
    for note in conversion.notes:
        logger.warning(note)
    return conversion.sections


def _library(raw: dict[str, Any]) -> str | None:
    if "data" in raw:
        return None
    if raw.keys() & {"alg", "datapool", "train_evaluation"}:
        return "RL4LMs"
    model, train = raw.get("model"), raw.get("train")
    has_path = isinstance(model, Mapping) and "model_path" in model
    has_trainer = isinstance(train, Mapping) and train.keys() & {"trainer", "seq_length"}
    return "trlX" if has_path or has_trainer else None


def _refuse_neighbours(path: str, raw: dict[str, Any]) -> None:
    for key, kind in _NEIGHBOURS.items():
        if key in raw:
            raise UsageError(f"{path} is {kind}.")


def _check(path: str, sections: dict[str, Any]) -> None:
    """So that what `convert` prints needs no more than its marked places filled."""
    filled = deepcopy(sections)
    for _, place in marked_places(filled):
        del place[MARK]
        place["function"] = "own.py:function"
    try:
        Config.model_validate(filled)
    except ValidationError as error:
        raise UsageError(
            f"{path} converts to values that onetrunk refuses.\n{explain(error.errors())}"
        ) from None
