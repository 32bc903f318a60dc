"""The manual's pages as blocks of code."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
PAGES = {
    page.name: page
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
}

_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


class Block(NamedTuple):
    language: str
    text: str
    file: str | None  # named just before the block, or in a comment that opens it

    @property
    def commands(self):
        lines = self.text.replace("&&", "\n").splitlines() if self.language == "sh" else []
        return [words for line in lines if (words := shlex.split(line, comments=True))]


def blocks(page):
    text = PAGES[page].read_text()
    for found in _BLOCK.finditer(text):
        named = re.search(r"`(\w+\.(py|csv|yaml))`:\s*\Z", text[: found.start()])
        named = named or re.match(r"# ([\w-]+\.yaml)\n", found[2])
        yield Block(found[1], found[2], named and named[1])


def prose(page):
    return _BLOCK.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}
