"""Uploading an exported model to the Hugging Face Hub."""

import json
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx2
from huggingface_hub import CommitOperationAdd, HfApi, get_token
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from onetrunk.core.errors import TrainingError, UsageError
from onetrunk.core.files import (
    ADAPTER_CONFIG,
    BASE_CHECKSUMS,
    CARD,
    RECORDS,
    holds_adapter,
    shorten,
)
from onetrunk.data.sources.names import looks_like_hub_id
from onetrunk.model.loading.manifest import MANIFEST, list_files, read_manifest, require_whole
from onetrunk.model.network.trunk import CRITIC_FILE
from onetrunk.monitoring.redact import without_logins

logger = logging.getLogger(__name__)

# The files of a model that a loader reads if it finds them.
_LOADED = (
    *("model*.safetensors", "model.safetensors.index.json", "pytorch_model*.bin"),
    *("pytorch_model.bin.index.json", "adapter_model.safetensors", "adapter_model.bin"),
    *("config.json", ADAPTER_CONFIG, "generation_config.json", "*processor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "added_tokens.json", "special_tokens_map.json"),
    *("chat_template.jinja", "chat_template.json", CRITIC_FILE.as_posix(), BASE_CHECKSUMS),
)
_VOCABULARIES = ("vocab.*", "merges.txt", "*.model", "*.spm", "additional_chat_templates/*.jinja")
_TEXTS = (CARD, "config.json", ".jinja")  # the endings of files that may quote a user's settings


def is_model_file(name: str) -> bool:
    return _matches(name, (*_LOADED, *_VOCABULARIES))


def require_portable(model: Path) -> None:
    """Refuse an adapter that could not be loaded on another machine."""
    if holds_adapter(model):
        base = json.loads((model / ADAPTER_CONFIG).read_bytes()).get("base_model_name_or_path")
        if not (isinstance(base, str) and looks_like_hub_id(base)) or Path(base).exists():
            raise UsageError(
                f"--push: {shorten(model)} is an adapter whose base is a local folder, so nobody "
                "could load it from the Hub. Export it with --merge."
            )


def collect_files(folder: Path) -> dict[str, Path | bytes]:
    """Return the card and the model's files, with no local path left in their settings."""
    require_whole(folder)
    require_portable(folder)
    listed, files = read_manifest(folder), dict[str, Path | bytes]()
    present = [n for n in list_files(folder) if n not in RECORDS.values() and n[0] != "."]
    for name in present:
        if name in listed or name == CARD or _matches(name, _LOADED):  # one may have been edited
            files[name] = _read_text(folder / name) if name.endswith(_TEXTS) else folder / name
    for name, content in files.items():
        if isinstance(content, bytes):
            _refuse_private_text(folder, name, content.decode(errors="replace"))
    if others := [name for name in present if name not in files]:
        logger.warning(f"Not uploaded, as they are no part of the model: {', '.join(others)}.")
    return files


def _refuse_private_text(folder: Path, name: str, text: str) -> None:
    """Refuse what an edit, or a system message that the model remembers, may have brought in."""
    places = {Path.home(), Path.cwd(), folder.absolute().parent}
    paths = [rf"(?<![\w.<]){re.escape(str(place))}(?![\w-])" for place in places if place.name]
    for number, line in enumerate(text.splitlines(), 1):
        has_path = any(re.search(path, line) for path in paths)
        if has_path or without_logins(line) != line:
            what = "a local path" if has_path else "what looks like a secret"
            raise UsageError(f"--push: {folder / name}, line {number}, has {what}. Remove it.")


def _read_text(path: Path) -> bytes:
    text = path.read_bytes()
    if path.suffix != ".json":
        return text
    settings = json.loads(text)
    if (cleaned := _without_paths(settings)) == settings:
        return text
    return json.dumps(cleaned, indent=2).encode()


def _without_paths(value: Any) -> Any:
    """Leave out the places from which transformers records that it loaded something."""
    if not isinstance(value, dict):
        return value
    return {
        key: _without_paths(item)
        for key, item in value.items()
        if not (key.endswith(("_path", "_file", "_dir")) and _is_local(item))
    }


def _is_local(value: Any) -> bool:
    return isinstance(value, str) and Path(value).is_absolute()


class Repository:
    def __init__(self, name: str, is_public: bool) -> None:
        """Make the repository if it is new, and check that the token may write to it."""
        self._api = api = HfApi()
        try:
            if not get_token():
                raise UsageError("there is no token. Run `hf auth login`, or set HF_TOKEN.")
            self.name = api.create_repo(name, private=not is_public, exist_ok=True).repo_id
            api.auth_check(self.name, write=True)
            self.is_public = not api.model_info(self.name).private
        except (OSError, ValueError, httpx2.HTTPError) as error:
            raise UsageError(f"--push: cannot write to {name}: {_reason(error)}") from None
        if is_public and not self.is_public:
            raise UsageError(
                f"--public applies to a new repository, and {self.name} is a private one. Make it "
                "public in its settings on the Hub, or leave the flag out."
            )

    @property
    def url(self) -> str:
        return f"{self._api.endpoint}/{self.name}"

    def upload(self, files: dict[str, Path | bytes]) -> None:
        """Add the files in one commit, which deletes nothing."""
        with self._uploading():
            head = self._api.model_info(self.name).sha
            present = self._api.list_repo_files(self.name, revision=head)
        if stale := [n for n in present if n not in files and _matches(n, (*_LOADED, MANIFEST))]:
            raise UsageError(
                f"--push: {self.name} has files of another model, which loaders could take for a "
                f"part of this one: {', '.join(stale)}. Delete them on the Hub, or name another "
                "repository."
            )
        with self._uploading(), _without_critics_origin(files) as sent:
            additions = [CommitOperationAdd(name, content) for name, content in sent.items()]
            commit = self._api.create_commit(
                self.name, additions, commit_message="Upload with onetrunk", parent_commit=head
            )
            missing = files.keys() - self._api.list_repo_files(self.name, revision=commit.oid)
        if missing:
            raise TrainingError(
                f"{self.name} did not take {', '.join(sorted(missing))}. Mend its .gitignore."
            )

    @contextmanager
    def _uploading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # its transfer libraries raise types of their own
            raise TrainingError(f"The upload to {self.name} failed: {_reason(error)}") from error


@contextmanager
def _without_critics_origin(files: dict[str, Path | bytes]) -> Iterator[dict[str, Path | bytes]]:
    """Stand in a copy for a critic whose header has the path of a reward model."""
    metadata = {}
    if isinstance(critic := files.get(CRITIC_FILE.as_posix()), Path):
        with safe_open(critic, "pt") as file:
            metadata = file.metadata()
    if not (isinstance(critic, Path) and _is_local(origin := metadata.get("started_from", ""))):
        yield files
        return
    with TemporaryDirectory() as scratch:
        copy = Path(scratch, critic.name)
        save_file(load_file(critic), copy, metadata | {"started_from": Path(origin).name})
        yield files | {CRITIC_FILE.as_posix(): copy}


def _matches(name: str, patterns: Iterable[str]) -> bool:
    """Match a whole path, in which a star does not cross folders."""
    depth = name.count("/")
    return any(fnmatchcase(name, one) and one.count("/") == depth for one in patterns)


def _reason(error: Exception) -> str:
    return f"{' '.join(str(error).split()).rstrip('.') or type(error).__name__}."
