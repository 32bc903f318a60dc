"""Responses that are better or worse, with the ids that they would have as demonstrations."""

from onetrunk.core.types import Example, Row
from onetrunk.data.columns.needs import is_pair
from onetrunk.data.tokens.batch_tokenizer import Request
from onetrunk.data.tokens.demonstrations import DemonstrationEncoder
from onetrunk.data.tokens.tokenise import Notes


class PreferenceEncoder(DemonstrationEncoder):
    """The chosen response, then the rejected one. An empty one is a stop and nothing else."""

    @property
    def settings(self) -> object:
        return type(self).__name__, super().settings

    def content(self, row: Row) -> object:
        return list(map(super().content, self._sides(row)))

    def foreseen(self, row: Row) -> list[Request]:
        return [request for own in map(super().foreseen, self._sides(row)) for request in own]

    def example(self, row: Row, notes: Notes) -> Example:
        chosen, rejected = (self._answer(row, row[side], notes) for side in ("chosen", "rejected"))
        if chosen == rejected:
            notes.add("dropped {} pairs whose sides read the same")
            return []
        return [chosen, rejected]

    def _sides(self, row: Row) -> list[Row]:
        return [_answered(row, row[side]) for side in ("chosen", "rejected")]


class RewardedEncoder(PreferenceEncoder):
    """A pair, or one text for each reward: a completion, a chat's last reply, or plain text."""

    def example(self, row: Row, notes: Notes) -> Example:
        if is_pair(row):
            return super().example(row, notes)
        (row,) = self._sides(row)
        if "prompt" in row and "completion" in row:
            return [self._answer(row, row["completion"], notes)]
        texts = self._windows(row["text"], notes) if "text" in row else []
        if len(texts) != 1:
            notes.add("shortened {} texts to the context" if texts else self.NO_RESPONSE)
        return texts[:1]

    def _sides(self, row: Row) -> list[Row]:
        if is_pair(row):
            return super()._sides(row)
        if "messages" not in row:
            return [row]
        chat = row["messages"]
        replies = [at for at, turn in enumerate(chat) if at and turn["role"] == "assistant"]
        if not replies:
            return [{"messages": chat}]
        return [{"prompt": chat[: replies[-1]], "completion": chat[replies[-1]]["content"]}]


def _answered(row: Row, completion: str) -> Row:
    return {name: row[name] for name in row if name != "messages"} | {"completion": completion}
