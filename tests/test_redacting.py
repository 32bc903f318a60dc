from pathlib import Path

import pytest

from onetrunk.monitoring.redact import without_secrets
from report_pages import logged, page_of


@pytest.mark.parametrize(
    "name",
    ["token", "API_KEY", "apikey", "openai_key", "aws_secret_access_key", "accessToken", "auth"],
)
def test_a_secret_is_known_by_its_name(name):
    assert without_secrets([{"args": {name: "s3cret", "scale": 2}}]) == [{"args": {"scale": 2}}]


def test_other_settings_stay():
    settings = {"max_new_tokens": 4, "token_env": "ONETRUNK_A", "key": "answer", "author": 1, 0: 1}
    assert without_secrets(settings) == settings


def test_a_report_shows_none():
    args = {"api_key": "s3cret", "judge": "https://me:s3cret@localhost/score"}
    page_of(logged("run", [{"step": 1}], rewards=[{"args": args}]))
    text = Path("page.html").read_text()
    assert "s3cret" not in text and "https://localhost/score" in text
