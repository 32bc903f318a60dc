"""What the manual shows is run, page by page, with tiny models in place of the hub's."""

import io
import json
import re
import shutil
from contextlib import chdir
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml

import chatting
import manual
import onetrunk
import tiny
from onetrunk import cli
from onetrunk.cli.app import app, parseable
from onetrunk.compat.trlx import default_ppo_config
from onetrunk.config.keys import types_at
from onetrunk.config.load import load_config
from onetrunk.config.yaml_loader import parse_yaml
from onetrunk.training.sweep import loop as sweep_loop

# These need a GPU, a download or minutes, or never end. Other tests run their like.
ONLY_PARSED = re.compile(r"serve-reward|doctor|distributed|--push")
NOTHING_TO_RUN = (
    "CHANGELOG.md",
    "architecture.md",
    "benchmarks.md",
    "contributing.md",
    "data.md",
    "gpu-check.md",
    "metrics.md",
    "reference.md",
    "samplers.md",
    "speed.md",
    "troubleshooting.md",
)
FROM_AN_EMPTY_FOLDER = ("README.md", "tutorial.md")
AMONG_RUNS = [page for page in manual.PAGES if page not in NOTHING_TO_RUN + FROM_AN_EMPTY_FOLDER]

TINY_MODELS = {
    "distilbert/distilgpt2": ("gpt2", {}),
    "openai-community/gpt2": ("gpt2", {}),
    "google-t5/t5-small": ("t5", {}),
    "google/flan-t5-small": ("t5", {"num_decoder_layers": 8}),
    "sentence-transformers/all-MiniLM-L6-v2": ("bert", {}),
}
# Local stand-ins for what a config would download, and responses that take no time.
SHORT = "--generation.max_new_tokens 3"
FLAGS = {
    "defacto-sft.yaml": SHORT,
    "defacto-ppo.yaml": SHORT,
    "tldr-sft": f"{SHORT} --data.train summaries --model.name openai-community/gpt2",
    "tldr-reward": "--data.train comparisons",
    "tldr-ppo": f"{SHORT} --data.train summaries",
    "cnndm-rouge": SHORT,
}
SMALL = {"method": {"name": "ppo", "rollouts": 4}, "generation": {"max_new_tokens": 3}}
RL4LMS = {
    "datapool": {"id": "dummy_pool", "args": {"prompt": "so", "n_samples": 2}},
    "reward_fn": {"id": "old.py:Flat"},
    "env": {"args": {"max_prompt_length": 8, "max_episode_length": 3}},
    "train_evaluation": {"n_iters": 1},
}


def arguments_of(words):
    """Those for onetrunk, whatever launches it."""
    words = words[words.index("onetrunk") + 1 :]
    return words[:-2] if words[-2:-1] in (["<"], [">"]) else words


def write_rows(file, rows):
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text("\n".join(map(json.dumps, rows)))


@pytest.fixture(scope="module")
def project(tmp_path_factory, saved_model):
    """The files and runs that pages take for granted."""
    folder, model = tmp_path_factory.mktemp("project"), saved_model("gpt2")
    job = SMALL | {"model": {"name": model}, "data": {"train": "prompts.jsonl"}}
    job |= {"rewards": [{"function": "my_rewards.py:brevity"}], "run": {"steps": 1}}
    policy = {"model_name": model, "generation_kwargs": {"do_sample": True, "max_new_tokens": 3}}
    algorithm = {
        "id": "ppo",
        "args": {"n_steps": 12, "n_epochs": 1},
        "kl_div": {"coeff": 0.1},
        "policy": {"id": "causal_lm_actor_critic_policy", "args": policy},
    }
    trlx = default_ppo_config().evolve(
        model={"model_path": model},
        tokenizer={"tokenizer_path": model},
        method={"num_rollouts": 4, "ppo_epochs": 1, "gen_kwargs": {"max_new_tokens": 3}},
    )
    data = {"prompts": tiny.DEMONSTRATIONS, "test": tiny.DEMONSTRATIONS, "pairs": tiny.PAIRS}
    files = {
        "my_rewards.py": "def brevity(completions):\n    return [-len(c) for c in completions]",
        "old.py": "class Flat:\n    def __call__(self, *_):\n        return 1",
        "article.txt": "the cat sat",
        "job.yaml": yaml.safe_dump(job),
        "gpt2_ppo.yml": yaml.safe_dump(RL4LMS | {"alg": algorithm}),
        "ppo_config.yml": yaml.safe_dump(trlx.to_dict()),
    }
    with chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setenv("ONETRUNK_CACHE", str(tmp_path_factory.mktemp("cache")))
        for name, text in files.items():
            Path(name).write_text(text)
        for name, rows in data.items():
            write_rows(f"{name}.jsonl", rows)
        onetrunk.train("job.yaml")
        for method, file in (("sft", "test.jsonl"), ("reward", "pairs.jsonl")):
            sections = {"data": {"train": file, "eval": file}, "method": {"name": method}}
            onetrunk.train({"model": model, **sections})
        for copy, run in (("ppo-2", "ppo-1"), ("grpo-1", "ppo-1"), ("reward-2", "reward-1")):
            shutil.copytree(f"runs/{run}", f"runs/{copy}")
    return folder


@pytest.fixture
def reader(saved_model, monkeypatch, capsys):
    return Reader(saved_model, monkeypatch, capsys)


class Reader:
    """Saves a page's files and runs its code and commands, in the order of the page."""

    def __init__(self, saved_model, monkeypatch, capsys):
        self.saved_model, self.monkeypatch, self.capsys = saved_model, monkeypatch, capsys

    def follow(self, page):
        """Returns the snippets and commands that were run."""
        ran, files, names = [], [], {}
        for block in manual.blocks(page):
            if block.file:
                Path(block.file).write_text(self.on_tiny(block.text))
                files.append(block.file)
            elif block.language == "python":
                exec(self.on_tiny(block.text), names)
                ran.append(block.text)
            elif block.language == "yaml" and any(file in block.text for file in files):
                base = yaml.safe_load(Path("runs/ppo-1/config.yaml").read_text())
                if "environment" in (shown := yaml.safe_load(block.text)):
                    chatting.save_model("chat")
                    data = {"train": [{"prompt": "2 times 3?", "completion": "6"}], "held_out": 0}
                    base |= {"model": "chat", "data": data | {"chat_template": "chatml-tools"}}
                onetrunk.train(base | shown)
                ran.append(block.text)
            for words in block.commands:
                if words[0] == "onetrunk" and not ONLY_PARSED.search(" ".join(words)):
                    self.run(words)
                    ran.append(words)
        return ran

    def on_tiny(self, text):
        for name, (family, changes) in TINY_MODELS.items():
            if name in text:
                text = text.replace(name, self.saved_model(family, **changes))
        return text

    def run(self, words):
        arguments = arguments_of(words)
        if "<" in words:
            self.monkeypatch.setattr("sys.stdin", io.StringIO(Path(words[-1]).read_text()))
        if arguments[0] == "sweep":  # without the seconds that each new process takes to start
            self.monkeypatch.setattr(sweep_loop, "run_in_process", lambda work, *_: work())
            arguments += ["--run.steps", "1", "--data.eval", "test.jsonl"]
        if arguments[0] == "train":
            arguments += FLAGS.get(arguments[1], "").split()
            arguments += ["--run.steps", str(1 + ("--run.steps" in arguments))]
        if "--checkpoint" in arguments and arguments[0] == "export":
            arguments[arguments.index("--checkpoint") + 1] = "2"
        self.capsys.readouterr()
        cli.main(list(map(self.on_tiny, arguments)))
        if ">" in words:
            Path(words[-1]).write_text(self.capsys.readouterr().out)


def test_the_readme_leads_from_an_empty_folder_to_a_model_and_its_report(reader):
    reader.follow("README.md")
    assert Path("runs/ppo-1/model/adapter_model.safetensors").is_file()
    assert "Before and after" in Path("runs/ppo-1/report.html").read_text()
    assert "ppo-2" in Path("report.html").read_text()


@pytest.mark.full
def test_every_command_of_the_tutorial_runs(reader):
    for folder, rows in {"summaries": tiny.DEMONSTRATIONS, "comparisons": tiny.PAIRS}.items():
        write_rows(f"{folder}/train.jsonl", rows)
        write_rows(f"{folder}/validation.jsonl", rows[:3])
    Path("article.txt").write_text("the cat sat")

    ran = reader.follow("tutorial.md")

    assert ran == [words for block in manual.blocks("tutorial.md") for words in block.commands]
    for task in ("defacto", "tldr"):
        for stage in ("sft", "reward", "ppo"):
            assert Path(f"runs/{task}-{stage}/model/model.safetensors").is_file()
    assert "defacto-ppo" in Path("samples.jsonl").read_text()


@pytest.mark.parametrize("page", AMONG_RUNS)
def test_a_page_can_be_followed(reader, project, page):
    shutil.copytree(project, ".", dirs_exist_ok=True)
    assert reader.follow(page), "Nothing ran. Add an example, or list the page in NOTHING_TO_RUN."


def test_the_pages_that_are_not_followed_have_nothing_to_run(reader):
    assert [page for page in NOTHING_TO_RUN if reader.follow(page)] == []


@pytest.mark.parametrize("page", manual.PAGES)
def test_every_command_exists_with_its_flags(page):
    targets = re.findall(r"^([\w-]+):", (manual.ROOT / "Makefile").read_text(), re.MULTILINE)
    for block in manual.blocks(page):
        assert block.language in ("sh", "python", "yaml", "json", "csv", "text", "")
        for words in block.commands:
            if "onetrunk" in words:
                app.parse_args(parseable(arguments_of(words)), exit_on_error=False)
                keys = [word[2:] for word in words if re.fullmatch(r"--\w+\.[\w.]+", word)]
                assert [key for key in keys if not types_at(key.split("."))] == []
            elif words[0] == "make":
                assert words[1] in targets
            elif words[:2] == ["python", "-m"]:
                assert find_spec(words[2])


@pytest.mark.parametrize("page", manual.PAGES)
def test_every_config_is_valid(page):
    for block in manual.blocks(page):
        if block.language != "yaml":
            continue
        are_alternatives = block.text.count("method:") > 1
        for text in block.text.splitlines() if are_alternatives else [block.text]:
            shown = parse_yaml(page, text)
            method = shown.get("method", {"name": "ppo"})
            rewards = {} if method["name"] == "reward" else {"rewards": ["rougeL"]}
            data = {"train": "rows.jsonl"} | shown.get("data", {})
            load_config({"model": "gpt2", "method": method} | rewards | shown | {"data": data})


@pytest.mark.parametrize("page", manual.PAGES.values(), ids=manual.PAGES)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", manual.prose(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in manual.anchors(target), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    readme = manual.PAGES["README.md"].read_text()
    paths = [page.relative_to(manual.ROOT).as_posix() for page in manual.PAGES.values()]
    assert [path for path in paths if f"({path}" not in readme] == ["README.md"]
