"""What the doctor found, in a form that is safe to paste into a bug report."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

Status = Literal["ok", "absent", "untried", "warning", "failed"]

_SECRET_NAME = re.compile(r"TOKEN(?!IZER|_PATH)|SECRET|PASSWORD|CREDENTIAL|_KEY", re.IGNORECASE)
_SHORTEST_SECRET = 6  # anything shorter is a switch, such as "1" or "false"
_URL = re.compile(r"(\w+://)(?:\S*@)?([^\s/?#]*)\S*")
_LONGEST_DETAIL = 400


@dataclass(frozen=True)
class Finding:
    name: str
    detail: str
    status: Status = "ok"
    remedy: str | None = None

    def redact(self) -> "Finding":
        """Removes secrets from the detail, then shortens it, so that none is cut in two."""
        detail = " ".join(_remove_secrets(self.detail).split())
        if len(detail) > _LONGEST_DETAIL:
            detail = f"{detail[:_LONGEST_DETAIL]}..."
        return replace(self, detail=detail)


Findings = Mapping[str, Sequence[Finding]]  # by section


def failures(findings: Findings) -> list[str]:
    return [one.name for section in findings.values() for one in section if one.status == "failed"]


def format_report(findings: Findings) -> Iterator[str]:
    for title, section in findings.items():
        yield title.capitalize()
        width = max(len(finding.name) for finding in section)
        for finding in section:
            status = finding.status.upper() if finding.status == "failed" else finding.status
            yield f"  {status:<7}  {finding.name:<{width}}  {finding.detail}".rstrip()
            if finding.remedy:
                yield f"  {'':<7}  {'':<{width}}  {finding.remedy}"
        yield ""
    failed = failures(findings)
    yield f"Failed: {', '.join(failed)}." if failed else "Nothing failed."


def _remove_secrets(text: str) -> str:
    secrets = [value for name, value in os.environ.items() if _SECRET_NAME.search(name)]
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    text = _URL.sub(r"\1\2", text)  # a password, a path and a query can each hold a key
    home = Path("~").expanduser()
    return re.sub(rf"{re.escape(str(home))}(?![\w.-])", "~", text) if home.name else text
