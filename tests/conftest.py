import gc
from collections import defaultdict
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from transformers.utils import logging

import fake_cuda
import tiny
from onetrunk import Trainer
from onetrunk.model.footprint.generator import GeneratorFootprint
from rotation import covering

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
logging.disable_progress_bar()
_SAVED, _FOOTPRINTS = set(), {}  # the folders of `saved_model`, and what was traced of them
_ALWAYS_TRACING = ("planner", "shared_cache", "checkpoint_kinds", "cuda_kernels")
_THREADS = torch.get_num_threads()
torch.set_num_threads(1)  # tiny tensors are slower on more


def pytest_addoption(parser):
    parser.addoption("--fake-cuda", action="store_true", help="run tests/cuda on the fake device")
    parser.addoption("--vllm", type=lambda name: Path(name).absolute(), help="its environment")


def pytest_configure(config):
    if config.option.fake_cuda:
        if torch.backends.cuda.is_built():
            pytest.exit("The fake device needs a CPU build of torch. Run `make gpu-check`.", 0)
        fake_cuda.install()


def pytest_ignore_collect(collection_path, config):
    """A process cannot lose the device again, so it runs either its tests or all the others."""
    if collection_path.name == "test_real_vllm.py":
        return not config.option.vllm or None
    is_test = collection_path.name.startswith("test_")
    return (is_test and (collection_path.parent.name == "cuda") != config.option.fake_cuda) or None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    rotated = defaultdict(list)
    for item in items:
        is_quick = hasattr(item, "callspec") and not item.get_closest_marker("full")
        if is_quick and item.get_closest_marker("rotated"):
            rotated[item.nodeid.partition("[")[0]].append(item)
    for name, cases in rotated.items():
        options = cases[0].get_closest_marker("rotated").kwargs
        quick = covering([item.callspec.params for item in cases], seed=name, **options)
        for index, item in enumerate(cases):
            if index not in quick:
                item.add_marker("full")


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk through all of torch and transformers


def vowels(completions):
    return [sum(letter in "aeiou" for letter in str(text)) / 4 for text in completions]


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _with_a_token_cache_of_its_own(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("ONETRUNK_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(autouse=True, scope="session")
def _as_an_account_that_trusts_no_run(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True)
def _without_a_network_on_the_fake_device(request, monkeypatch):
    if request.config.option.fake_cuda:  # as on a cluster's compute node
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture(autouse=True)
def _tracing_each_saved_model_once(request, monkeypatch):
    """Tracing for the plan is a third of a tiny run. Tests of the tracing do it every time."""

    def trace(source, training, *options):
        if source.name not in _SAVED or source.is_given or source.settings.tokenizer is not None:
            return GeneratorFootprint(source, training, *options)
        key = repr((source.settings, training, source.record(), options))
        if key not in _FOOTPRINTS:
            _FOOTPRINTS[key] = GeneratorFootprint(source, training, *options)
        return _FOOTPRINTS[key]

    if request.path.stem.removeprefix("test_") not in _ALWAYS_TRACING:
        for module in ("online", "offline"):
            monkeypatch.setattr(f"onetrunk.training.{module}.GeneratorFootprint", trace)


@pytest.fixture
def warnings(caplog):
    """What onetrunk has warned of so far."""
    return lambda: [
        record.getMessage()
        for record in caplog.records
        if record.name.startswith("onetrunk") and record.levelno >= logging.WARNING
    ]


@pytest.fixture
def offline_datasets(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)


@pytest.fixture
def all_threads():
    torch.set_num_threads(_THREADS)
    yield
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def saved_model(tmp_path_factory):
    @cache
    def save(family, chats=False, **changes):
        folder = tmp_path_factory.mktemp(family)
        model = tiny.model(family, **changes)
        model.save_pretrained(folder)
        wrap = "$A </s>" if model.config.is_encoder_decoder else "<s> $A"
        wrap = "<s> $A </s>" if family in tiny.ENCODERS else wrap
        (tiny.chat_tokenizer if chats else tiny.tokenizer)(wrap).save_pretrained(folder)
        _SAVED.add(str(folder))
        return str(folder)

    return save


@pytest.fixture
def make_config(saved_model):
    """A small job on ragged prompts. Each section that is given is merged into the default one."""

    def make(family="gpt2", way="full", rewards=(vowels,), **sections):
        defaults = {
            "model": {"name": saved_model(family), **tiny.WAYS[way]},
            "data": {"train": tiny.PROMPTS},
            "method": {"name": "ppo", "rollouts": 6, "batch_size": 3},
            # Several stops, so that responses end at very different lengths.
            "generation": {"max_new_tokens": 10, "stop_ids": tiny.ids_of("xyz.")},
            "optimizer": {"lr": 1e-3},
            "run": {"steps": 3},
        }
        return {**merged(defaults, sections), "rewards": list(rewards)}

    return make


@pytest.fixture
def make_offline(saved_model):
    """A small job that learns from its data."""

    def make(name, family="gpt2", way="full", rewards=(), **sections):
        defaults = {
            "model": {"name": saved_model(family), **tiny.WAYS[way]},
            "data": {"train": tiny.ROWS[name]},
            "method": {"name": name},
            "optimizer": {"lr": 1e-3},
        }
        return {**merged(defaults, sections), "rewards": list(rewards)}

    return make


def merged(defaults, sections):
    names = {**defaults, **sections}
    return {name: {**defaults.get(name, {}), **sections.get(name, {})} for name in names}


@pytest.fixture
def make_trainer(make_config):
    return lambda *args, **sections: Trainer(make_config(*args, **sections))
