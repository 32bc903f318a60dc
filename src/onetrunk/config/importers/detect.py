"""Recognising the config of RL4LMs or trlX, and reading it as onetrunk's."""

import logging
import sys
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from onetrunk.config.importers.conversion import MARK, explain_mark, find_marked_places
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
    "tune_config": "a trlX sweep. Give it after its config: onetrunk sweep CONFIG SPACE",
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
    """Return the file as an onetrunk config in YAML, and log what is not carried over exactly."""
    raw = read_sections(Path(path))
    library = detect_library(path, raw)
    if library is None:
        if {"model", "data", "method"} <= raw.keys():
            raise UsageError(f"{path} is already an onetrunk config. Run: onetrunk train {path}")
        raise UsageError(
            f"{path} is neither an RL4LMs task file (with the sections alg and datapool) nor a "
            "trlX config (with train, model and method)."
        )
    sections = convert_if_foreign(path, raw)
    _validate(path, sections)
    header = f"# Converted from {library}.\n"
    if requests := [explain_mark(key, place) for key, place in find_marked_places(sections)]:
        header += f"# Before training, put your own function or data in place of each {MARK}.\n"
    for line in requests:
        logger.warning(line)
    # Elsewhere, as when Windows redirects the output, escapes keep the text whole.
    is_utf8 = (sys.stdout.encoding or "utf-8").lower() == "utf-8"
    return header + yaml.dump(
        sections, Dumper=_Readable, sort_keys=False, allow_unicode=is_utf8, width=1000
    )


def convert_if_foreign(path: str, raw: dict[str, Any]) -> dict[str, Any]:
    """Return the file's sections, converted if they are another library's."""
    library = detect_library(path, raw)
    if library is None:
        return raw
    try:
        conversion = _CONVERTERS[library](raw)
    except UsageError as error:
        raise UsageError(f"{path}, read as a config of {library}: {error}") from None
    for note in conversion.notes:
        logger.warning(note)
    return conversion.sections


def detect_library(path: str, raw: dict[str, Any]) -> str | None:
    """Return the library whose config this is, if any, and refuse the files that lie beside one."""
    if "data" not in raw:
        if raw.keys() & {"alg", "datapool", "train_evaluation"}:
            return "RL4LMs"
        model, train = raw.get("model"), raw.get("train")
        has_path = isinstance(model, Mapping) and "model_path" in model
        if has_path or (isinstance(train, Mapping) and train.keys() & {"trainer", "seq_length"}):
            return "trlX"
    for key, kind in _NEIGHBOURS.items():
        if key in raw:
            raise UsageError(f"{path} is {kind}.")
    return None


def _validate(path: str, sections: dict[str, Any]) -> None:
    """Check that the converted config needs no more than its marked places filled."""
    filled = deepcopy(sections)
    for _, place in find_marked_places(filled):
        del place[MARK]
        place["function"] = "own.py:function"
    try:
        Config.model_validate(filled)
    except ValidationError as error:
        raise UsageError(
            f"{path} converts to values that onetrunk refuses.\n{explain(error.errors())}"
        ) from None
