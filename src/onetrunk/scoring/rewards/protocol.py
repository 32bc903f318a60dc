"""What a reward server and its clients agree on. docs/rewards.md makes it public."""

import re

from onetrunk.core.errors import UsageError

HEALTH, SCORE = "/health", "/score"
TOKEN_VARIABLE = "ONETRUNK_REWARD_TOKEN"
JUDGE_TOKEN_VARIABLE = "ONETRUNK_JUDGE_TOKEN"


def check_token(origin: str, token: str) -> str:
    """Refuse characters that an HTTP library would refuse too, quoting the token."""
    token = token.strip()
    if not re.fullmatch(r"[!-~]+", token) or set(token) & set("\"'\\"):
        raise UsageError(
            f"{origin}: a token is made of ASCII letters, digits and punctuation, without spaces, "
            "quotes or backslashes. Make one with: openssl rand -hex 32"
        )
    return token
