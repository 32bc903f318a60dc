"""Checking that an adapter's base model still has the weights that it was trained on."""

import json
from pathlib import Path

from onetrunk.core.errors import UsageError
from onetrunk.core.files import BASE_CHECKSUMS
from onetrunk.model.loading.identity import Identity, ModelFiles, differing


def record_base(adapter: Path, weights: Identity) -> None:
    (adapter / BASE_CHECKSUMS).write_text(json.dumps({"xxh3_128": weights}, indent=2), "utf-8")


def require_same_base(key: str, adapter: Path, base: ModelFiles) -> None:
    record = adapter / BASE_CHECKSUMS
    if record.is_file() and differing(
        json.loads(record.read_text("utf-8"))["xxh3_128"], base.weights()
    ):
        raise UsageError(
            f"{key}: the adapter {adapter} was trained on other weights than {base.name} has now. "
            f"Name the original in its adapter_config.json, or delete {record} to use these."
        )
