"""Finding the run that made a model."""

from pathlib import Path

from onetrunk.layout import SAVED_MODELS


def saved_models(run: Path) -> list[str]:
    return [name for name in SAVED_MODELS if (run / name).is_dir()]


def run_folder_of(model: str) -> Path | None:
    """The run that this folder is, or is the `model/` or `best/` of."""
    folder = Path(model).absolute()
    for run in (folder, folder.parent) if folder.name in SAVED_MODELS else (folder,):
        if (run / "config.yaml").is_file() and saved_models(run):
            return run
    return None
