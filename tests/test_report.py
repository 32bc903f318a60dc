"""What a report shows, and where it is written."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import onetrunk
from chatting import A, T, call
from onetrunk.core.errors import TrainingError, UsageError
from onetrunk.monitoring.report.writing import write_report
from onetrunk.monitoring.terminal import format_transcript
from report_pages import Page, logged, page_of, sample, words

STORED = Path(__file__).parent / "stored_runs" / "format-1"


def test_a_real_run_shows_what_it_logged(make_config):
    chats = [[{"role": "user", "content": text}] for text in ("so long", "why")]
    rows = [{"prompt": chat} for chat in chats]
    run = onetrunk.train(make_config(data={"train": rows, "eval": rows}))
    page = page_of(run.dir)
    names = {"reward", "reward/vowels", "kl", "entropy", "response_tokens", "value_loss"}
    assert page.figures >= names | {"reward against kl", "phases", "planned against measured"}
    for name in names:
        shown = [float(hint[3]) for hint in page.hints(name)]
        assert shown == pytest.approx([line[name] for line in run.metrics], rel=1e-3)
    before, after = run.metrics[0]["eval/initial/reward"], run.metrics[-1]["eval/reward"]
    shown = map(float, page.rows("figures")["reward"])
    assert list(shown) == pytest.approx([before, after, after - before], rel=1e-3)
    samples = map(json.loads, (run.dir / "samples.jsonl").read_text().splitlines())
    texts = [own["completion"] for own in samples if own["split"] == "eval"]
    assert page.cases == [["so long", texts[0], texts[2]], ["why", texts[1], texts[3]]]
    assert page.texts("span[@class='role']") == ["user", "user"]
    assert "sampling" in words(page.figure("phases"))
    assert "of the plan" in words(page.figure("planned against measured"))


def test_stored_runs_are_read_without_torch_and_left_alone():
    runs = [str(STORED / name) for name in ("ppo", "nlpo", "sft", "reward")]
    files = sorted(STORED.rglob("*"))
    script = "import sys; from onetrunk.monitoring.report.writing import write_report as w"
    script += "; w(sys.argv[1:])"
    subprocess.run(
        [sys.executable, "-c", f"{script}; sys.exit('torch' in sys.modules)", *runs], check=True
    )
    page = Page("report.html")
    assert sorted(STORED.rglob("*")) == files
    assert page.texts("button") == ["ppo", "nlpo", "sft", "reward"]
    assert [hint[2:4] for hint in page.hints("loss", "held-out", 2)] == [
        ["0", "3.82"],
        ["3", "3.701"],
    ]
    assert ["a", *[" a very long reply that goes on", " and a cold one"] * 2] in page.cases
    assert words(page.figure("planned against measured")).count("no plan was logged") == 4


def test_runs_are_overlaid_with_their_own_names_colours_and_settings():
    def run(name, lr, text):
        metrics = [{"step": 1, "reward": lr, "eval/initial/reward": 0, "eval/reward": lr}]
        samples = [sample(0, "eval", "p", "old"), sample(1, "eval", "p", text)]
        return logged(name, metrics, samples, optimizer={"lr": lr}, run={"seed": 7, "dir": name})

    runs = [run("a/ppo", 1, "x"), run("b/ppo", 2, "y"), run("b/grpo", 3, "z")]
    page = page_of(*runs, "b/../a/ppo")
    assert page.texts("button") == ["a/ppo", "b/ppo", "grpo"]
    heights = [page.hints("reward", run=at)[0][1] for at in range(3)]
    assert heights[0] > heights[1] > heights[2]  # from the top
    assert page.rows("differences") == {"optimizer.lr": ["1", "2", "3"]}
    assert page.texts("dl[@class='card settings']") == ["run.seed7"]
    assert page.cases == [["p", "old", "x", "old", "y", "old", "z"]]
    style = page_of(*(run(f"r{at}", 1, "") for at in range(20))).root.find(".//style").text
    assert (
        len({rule.partition("{")[2] for rule in style.splitlines() if rule.startswith("[data-run")})
        == 20
    )


def test_text_stays_text_and_nothing_is_fetched():
    text = "</script></div><img src=x> '\" &amp; {{ 7 * 7 }} <!-- é"
    metrics = [
        {"step": 1, f"reward/{text}": 1, f"eval/{text}": 1, f"seconds/{text}": 1, "seconds": 1}
    ]
    chat = [{"role": text, "content": text}]
    samples = [sample(0, "eval", chat, text) | {text: 1}, sample(1, "eval", chat, "\0\ud83d")]
    name = "a&amp;b 'c'"
    runs = [
        logged(own, metrics, samples, model={"name": text}, x={text: own}) for own in (name, "d")
    ]
    page = page_of(*runs)
    elements = list(page.root.iter())
    assert [e.tag for e in elements if e.tag in ("script", "img")] == ["script"]
    assert not [e for e in elements if "src" in e.attrib]
    assert all(e.get("href", "#").startswith(("#", "data:")) for e in elements)
    assert "://" not in Path("page.html").read_text("utf-8")
    assert page.texts("button") == [name, "d"]
    assert {text, f"reward/{text}"} <= page.figures
    assert page.rows("differences") == {f"x.{text}": [name, "d"]}
    assert page.cases == [[text, *["\\x00\\ud83d"] * 2]]
    assert page.texts("span[@class='role']") == [text]


def test_a_run_in_progress():
    run = logged("run", samples=[sample(0, "eval", "p", "old")], run={"steps": 9})
    page = page_of(run)
    assert page.texts("p[@class='card notice']") == ["No step has been logged yet."]
    assert page.cases == [["p", "old"]]

    losses = [1, 2, None, 4, 5]
    lines = [
        {"step": at + 1, "loss": x, "reward": None, "kl": 1, "note": "hi"}
        for at, x in enumerate(losses)
    ]
    lines[0]["eval/initial/reward"] = None
    (run / "metrics.jsonl").write_text(
        "\n".join(map(json.dumps, lines)) + '\n{"step": 6, "loss": 6'
    )
    with (run / "samples.jsonl").open("ab") as file:
        file.write(
            f"{json.dumps(sample(6, 'eval', 'p', 'too new'))}\n".encode()
            + b'{"step": 6, "prompt": "\xc3'
        )
    page = page_of(run)
    assert page.figures == {"loss", "reward", "kl"}
    assert [hint[2] for hint in page.hints("loss")] == ["1", "2", "4", "5"]
    assert page.figure("loss").find(".//path[@class='line']").get("d").count("M") == 2
    assert "1 not finite" in words(page.figure("loss"))
    assert "No finite value" in words(page.figure("reward"))
    assert "5 of 9" in page.texts("dd")
    assert page.cases == [["p", "old"]]


def test_evaluations_are_paired_by_prompt_even_without_one_before_training():
    metrics = [{"step": step, "eval/reward": step} for step in (2, 4, 6)]
    samples = [
        sample(step, split, prompt, f"{split}{step}.{at}")
        for step in (2, 4, 6)
        for split in ("train", "eval")
        for at, prompt in enumerate("aba" if step < 6 else "baa")
    ]
    assert page_of(logged("run", metrics, samples)).cases == [
        ["b", "eval2.1", "eval6.0"],
        ["a", "eval2.0", "eval6.1"],
        ["a", "eval2.2", "eval6.2"],
    ]


@pytest.mark.parametrize(
    ("prompts", "cases"),
    [
        ("abcdefbha", [["a", "1", "9"], ["b", "2", "7"]]),
        ("aacdefghi", [["a", "1"], ["i", "9"]]),
        ("a", [["a", "1"]]),
    ],
)
def test_without_evaluation_rollouts_are_compared(prompts, cases):
    samples = [sample(at + 1, "train", prompt, str(at + 1)) for at, prompt in enumerate(prompts)]
    metrics = [{"step": own["step"], "reward": 0} for own in samples]
    assert page_of(logged("run", metrics, samples)).cases == cases


def test_time_by_phase_and_memory_add_up():
    line = {
        "seconds": 10,
        "seconds/sampling": 6,
        "seconds/update": 3,
        "planned_memory_bytes": 2**32,
    }
    metrics = [
        {"step": 1, **line, "peak_memory_bytes": 3 * 2**30},
        {"step": 2, **line, "peak_memory_bytes": 2**30, "seconds/evaluation": 5},
    ]
    page = page_of(logged("run", metrics))
    assert words(page.figure("phases")).endswith(
        "25 s sampling 48% update 24% evaluation 20% other 8%"
    )
    memory = words(page.figure("planned against measured"))
    assert memory.endswith("75% of the plan measured 3.00 GiB planned (outline) 4.00 GiB")


def test_reward_against_kl_pairs_the_figures_of_a_step():
    figures = [(1, 10), (2, None), (None, 30), (4, 20)]
    metrics = [{"step": at + 1, "reward": r, "kl": kl} for at, (r, kl) in enumerate(figures)]
    hints = page_of(logged("run", metrics)).hints("reward against kl")
    assert [hint[2:] for hint in hints] == [["1", "1", "KL 10"], ["4", "4", "KL 20"]]
    assert hints[0][0] < hints[1][0] and hints[0][1] > hints[1][1]


def test_where_the_report_goes():
    one, other = logged("one"), logged("other")
    assert write_report([one]) == write_report(["one", "./one/"]) == one / "report.html"
    assert write_report([one, other]) == Path("report.html")
    assert write_report([other], Path("report.html")) == Path("report.html")
    assert Page("report.html").texts("h1") == ["other"]
    assert write_report([one], Path("new/page.html")).is_file()


def test_only_a_report_is_replaced():
    run = logged("run")
    (run / "report.html").write_text("<html>mine</html>")
    for destination in (None, run / "config.yaml"):
        with pytest.raises(UsageError, match="is not a report"):
            write_report([run], destination)
    assert (run / "report.html").read_text() == "<html>mine</html>"
    with pytest.raises(UsageError, match="is a folder"):
        write_report([run], run)
    with pytest.raises(UsageError, match="Cannot write in"):
        write_report([run], run / "config.yaml" / "in" / "page.html")


def test_a_failed_write_leaves_the_last_report(monkeypatch):
    run = logged("run")
    whole = write_report([run]).read_bytes()

    def fill_the_disk(path, text, **_):
        path.write_bytes(text[:300].encode())
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_text", fill_the_disk)
    with pytest.raises(TrainingError, match="No space"):
        write_report([run])
    assert [path.read_bytes() for path in run.glob("*report*")] == [whole]


def test_what_is_no_run_is_refused_with_a_remedy():
    run = logged("runs/sft-1")
    for wrong in ("runs", run / "model", run / "config.yaml"):
        with pytest.raises(UsageError, match=r"not a run folder.*runs.sft-1\.$"):
            write_report([run, wrong])
    with pytest.raises(UsageError, match="Name a run folder"):
        write_report([])
    (run / "run.json").write_text('{"format_version": 99}')
    with pytest.raises(UsageError, match="later version"):
        write_report([run])
    assert not list(Path().rglob("*.html"))


EPISODE = [
    A("Let me <b>see</b>.", reasoning_content="Hm.", tool_calls=call(port="<i>") + call()),
    T("</div>\nuser: \x1b[2J"),
    T("x" * 5000),
    A("Noon."),
]


def test_an_episode_is_shown_whole_with_its_ending():
    more = {"transcript": EPISODE, "ending": "max_turns", "finished": False, "reward": None}
    names = ["turns", "tool_calls", "tool_errors", "ended/answered", "ended/max_turns"]
    weights = ["sampler_weight", "sampler_weight_max", "sampler_weight_truncated"]
    line = dict.fromkeys([*names, *weights, "unscored", "seconds", "seconds/sync"], 1)
    page = page_of(logged("run", [{"step": 1, **line}], [sample(1, "train", "p", "Noon.") | more]))
    calls = ['tide({"port": "<i>"})', "tide()"]
    results = ["</div>\nuser: \\x1b[2J", "x" * 5000]
    assert page.cases == [["p", "Hm.", "Let me <b>see</b>.", *calls, *results, "Noon."]]
    assert "step 1 reward none ended: max_turns" in page.texts("div[@class='facts quiet']")
    for section, shown in {"episodes": names, "sampler": weights, "reward": ["unscored"]}.items():
        figures = page.root.iterfind(f".//section[@id='{section}']//figure")
        assert [figure.get("data-figure") for figure in figures] == shown
    assert "sync 100%" in words(page.figure("phases"))


def test_a_transcript_for_the_terminal():
    assert format_transcript([A(None, tool_calls=call()), *EPISODE[:2], A("")]).split("\n") == [
        "call: tide()",
        "reasoning: Hm.",
        "assistant: Let me <b>see</b>.",
        'call: tide({"port": "<i>"})',
        "call: tide()",
        "tool: </div>",
        "  user:  [2J",
        "assistant: ",
    ]
