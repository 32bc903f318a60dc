"""Run folders with made-up logs, and report pages read back as a browser would parse them."""

import json
from html.parser import HTMLParser
from pathlib import Path
from xml.etree.ElementTree import TreeBuilder

import yaml

from onetrunk.monitoring.report.writing import write_report


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self._tree = TreeBuilder()
        self.feed(Path(path).read_text("utf-8"))
        self.root = self._tree.close()

    def handle_starttag(self, tag, attrs):
        self._tree.start(tag, dict(attrs))
        if tag in ("meta", "link", "wbr"):
            self._tree.end(tag)

    def handle_endtag(self, tag):
        assert self._tree.end(tag).tag == tag

    def handle_data(self, data):
        self._tree.data(data)

    def texts(self, path):
        return [words(found) for found in self.root.iterfind(f".//{path}")]

    def figure(self, name):
        return next(f for f in self.root.iter("figure") if f.get("data-figure") == name)

    @property
    def figures(self):
        return {figure.get("data-figure") for figure in self.root.iter("figure")}

    def hints(self, name, kind="training", run=0):
        """Each point's place, steps, value and remark."""
        trace = self.figure(name).find(f".//g[@class='{kind}'][@data-run='{run}']")
        return json.loads(trace.get("data-hints"))

    def rows(self, table):
        rows = self.root.iterfind(f".//table[@class='{table}']/tbody/tr")
        return {words(row[0]): [words(cell) for cell in row[1:]] for row in rows}

    @property
    def cases(self):
        """Each prompt, and then each run's text before and after."""
        texts = ".//div[@class='text']"
        return [[t.text or "" for t in case.iterfind(texts)] for case in self.root.iter("article")]


def words(element):
    return " ".join("".join(element.itertext()).split())


def logged(name, metrics=(), samples=(), **sections):
    folder = Path(name)
    folder.mkdir(parents=True)
    (folder / "run.json").write_text('{"format_version": 1}')
    (folder / "config.yaml").write_text(yaml.safe_dump(sections))
    for file, records in (("metrics.jsonl", metrics), ("samples.jsonl", samples)):
        if records:
            (folder / file).write_text("".join(f"{json.dumps(r)}\n" for r in records))
    return folder


def sample(step, split, prompt, completion):
    return {"step": step, "split": split, "prompt": prompt, "completion": completion}


def page_of(*runs):
    return Page(write_report(runs, Path("page.html")))
