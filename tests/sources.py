"""Prompts from any source of rows, and sets to read them from."""

from datasets import Dataset, DatasetDict

from onetrunk.data.columns.reading import read_rows, read_splits
from onetrunk.data.config import RowsConfig


def read(source, **options):
    config = RowsConfig(train=source)
    return read_rows("data.train", config.train, config, "prompts", **options)


def prompts(rows):
    return None if rows is None else [row["prompt"] for row in rows]


def split(train, **options):
    return tuple(map(prompts, read_splits(RowsConfig(train=train, **options), "prompts")))


def numbered(name, count):
    return [f"{name} {number}" for number in range(count)]


def dataset_of(**sizes):
    return DatasetDict(
        {name: Dataset.from_dict({"prompt": numbered(name, size)}) for name, size in sizes.items()}
    )
