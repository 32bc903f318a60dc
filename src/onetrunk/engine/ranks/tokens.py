"""Tokenising once for all processes."""

from onetrunk.core.errors import UsageError
from onetrunk.core.types import Prompt
from onetrunk.data.columns.table import Rows
from onetrunk.data.tokens.prompts import PromptEncoder
from onetrunk.data.tokens.table import TokenTable, load_table
from onetrunk.data.tokens.tokenise import Encoder, table_name, tokenise
from onetrunk.engine import ranks


def tokenise_once(rows: Rows, encoder: Encoder, cache: bool) -> TokenTable:
    """Tokenise in the first process. The others map the cache's table, or else are sent it."""
    name, made = table_name(rows, encoder), list[TokenTable]()
    if len(set(ranks.all_gather(name))) > 1:
        raise UsageError(
            f"{rows.key}: the processes have different rows or tokenizers. Give each all the "
            "rows, in the same order: onetrunk divides them."
        )
    ranks.on_rank_zero(lambda: made.append(tokenise(rows, encoder, cache, name)))
    table = made[0] if made else load_table(name) if cache else None
    if any(ranks.all_gather_int(table is None)):
        sent = ranks.on_rank_zero(lambda: made[0])
        return sent if table is None else table
    assert table is not None
    return table


def tokenise_prompts(rows: Rows, encoder: PromptEncoder, cache: bool) -> list[Prompt]:
    table = tokenise_once(rows, encoder, cache)
    return [Prompt(row, text.prompt) for row, (text,) in zip(rows, table, strict=True)]
