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

import manual
import onetrunk
import tiny
from onetrunk import cli
from onetrunk.cli.app import app, parseable
from onetrunk.compat.trlx import default_ppo_config
from onetrunk.config.keys import types_at
from onetrunk.config.load import load_config
from onetrunk.config.yaml_loader import parse_yaml

# These need a GPU, a download or minutes, or never end. Other tests run their like.
ONLY_PARSED = re.compile(r"serve-reward|doctor|distributed|randomwalks|gsm8k|tldr|cnndm|defacto")
OWN_CONFIGS = ("extending.md", "compat.md")  # pages whose YAML names the files that they show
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


@pytest.fixture(scope="module")
def project(tmp_path_factory, saved_model):
    """The files and runs that pages take for granted."""
    folder, model = tmp_path_factory.mktemp("project"), saved_model("gpt2")
    job = SMALL | {"model": {"name": model}, "data": {"train": "prompts.jsonl"}}
    job |= {"rewards": ["my_rewards.py:brevity"], "run": {"steps": 1}}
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
    rows = {"prompts": tiny.DEMONSTRATIONS, "test": tiny.DEMONSTRATIONS, "pairs": tiny.PAIRS}
    files = {
        **{f"{name}.jsonl": "\n".join(map(json.dumps, own)) for name, own in rows.items()},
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
        onetrunk.train("job.yaml")
        for method, data in (("sft", "test.jsonl"), ("reward", "pairs.jsonl")):
            sections = {"data": {"train": data, "eval": data}, "method": {"name": method}}
            onetrunk.train({"model": model, **sections})
        for copy, run in (("ppo-2", "ppo-1"), ("grpo-1", "ppo-1"), ("reward-2", "reward-1")):
            shutil.copytree(f"runs/{run}", f"runs/{copy}")
    return folder


@pytest.fixture
def follow(saved_model, monkeypatch, capsys):
    def on_tiny(text):
        return re.sub(r"distilbert/distilgpt2|google-t5/t5-small", saved_model("gpt2"), text)

    def run(words):
        arguments = list(map(on_tiny, arguments_of(words)))
        if "<" in words:
            monkeypatch.setattr("sys.stdin", io.StringIO(Path(words[-1]).read_text()))
        if arguments[0] == "train":
            arguments += ["--run.steps", str(1 + ("--run.steps" in arguments))]
        if "--checkpoint" in arguments and arguments[0] == "export":
            arguments[arguments.index("--checkpoint") + 1] = "2"
        capsys.readouterr()
        cli.main(arguments)
        if ">" in words:
            Path(words[-1]).write_text(capsys.readouterr().out)

    def follow(page):
        names = {}
        for block in manual.blocks(page):
            if block.file:
                Path(block.file).write_text(on_tiny(block.text))
            elif block.language == "python":
                exec(on_tiny(block.text), names)
            elif block.language == "yaml" and page in OWN_CONFIGS:
                onetrunk.train(yaml.safe_load(Path("job.yaml").read_text() + block.text))
            for words in block.commands:
                if words[0] == "onetrunk" and not ONLY_PARSED.search(" ".join(words)):
                    run(words)

    return follow


def test_the_readme_leads_from_an_empty_folder_to_a_model_and_its_report(follow):
    follow("README.md")
    assert Path("runs/ppo-1/model/adapter_model.safetensors").is_file()
    assert "Before and after" in Path("runs/ppo-1/report.html").read_text()
    assert "ppo-2" in Path("report.html").read_text()


@pytest.mark.parametrize("page", [page for page in manual.PAGES if page != "README.md"])
def test_a_page_can_be_followed(follow, project, page):
    shutil.copytree(project, ".", dirs_exist_ok=True)
    follow(page)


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
    assert [page for page in manual.PAGES if f"(docs/{page}" not in readme] == ["README.md"]
