"""Writes logprobs in the two shapes that OpenAI uses, for chat and for completions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from forkgym.engines.protocol import EngineError, Generation
from forkgym.errors import BadRequest
from forkgym.tokens.tokenizer import Tokenizer

IMPOSSIBLE = -9999.0  # JSON has no minus infinity, and this is what OpenAI and vLLM write.

Row = Mapping[int, float]


class Logprobs:
    """Writes a reply's logprobs with the `top` likeliest tokens. `as_ids` names tokens by id."""

    def __init__(self, tokenizer: Tokenizer, top: int, *, as_ids: bool) -> None:
        self._tokenizer, self._top, self._as_ids = tokenizer, top, as_ids
        self._offset = 0

    def for_chat(self, piece: Generation) -> list[dict[str, Any]]:
        return [
            self._entry(token, row[token])
            | {"top_logprobs": [self._entry(*pair) for pair in _ranked(row)[: self._top]]}
            for token, row in zip(piece.token_ids, self._rows(piece), strict=True)
        ]

    def for_completion(self, piece: Generation, echoed: Sequence[int]) -> dict[str, list[Any]]:
        """Return the logprobs of the `echoed` prompt, whose first token has none, and the piece."""
        rows: list[Row | None] = [*_prompt_rows(piece, echoed), *self._rows(piece)]
        columns: dict[str, list[Any]] = {
            name: [] for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        }
        for token, row in zip([*echoed, *piece.token_ids], rows, strict=True):
            top: dict[str, float] = {}
            for other, logprob in _ranked(row or {}):
                top.setdefault(self._token_name(other), logprob)  # Two ids can have the same text.
            columns["tokens"].append(self._token_name(token))
            columns["token_logprobs"].append(row and _json_logprob(row[token]))
            columns["top_logprobs"].append(top or None)
            columns["text_offset"].append(self._offset)
            utf8 = self._tokenizer.token_bytes(token)
            # The offset counts characters, so UTF-8's continuation bytes are left out.
            self._offset += sum(byte & 0xC0 != 0x80 for byte in utf8)
        return columns

    def _rows(self, piece: Generation) -> list[Row]:
        tops = piece.top_logprobs if self._top else [{}] * len(piece.token_ids)
        if piece.token_ids and tops is None:
            raise _not_reported("the likeliest tokens", "top logprobs")
        sampled = zip(piece.token_ids, piece.logprobs, tops or (), strict=True)
        return [{**top, token: logprob} for token, logprob, top in sampled]

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        utf8 = list(self._tokenizer.token_bytes(token))
        return {"token": self._token_name(token), "logprob": _json_logprob(logprob), "bytes": utf8}

    def _token_name(self, token: int) -> str:
        """Name a token by its id or its text, or by its bytes if they are part of a character."""
        if self._as_ids:
            return f"token_id:{token}"
        utf8 = self._tokenizer.token_bytes(token)
        try:
            return utf8.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in utf8)


def _prompt_rows(piece: Generation, echoed: Sequence[int]) -> list[Row | None]:
    if len(echoed) < 2:
        return [None] * len(echoed)
    if (rows := piece.prompt_logprobs) is None:
        raise _not_reported("a prompt's logprobs", "echo")
    if len(rows) != len(echoed) - 1 or not all(map(dict.__contains__, rows, echoed[1:])):
        raise EngineError("The engine's prompt logprobs are not those of the prompt's tokens.")
    return [None, *rows]


def _ranked(row: Row) -> list[tuple[int, float]]:
    return sorted(
        ((token, _json_logprob(value)) for token, value in row.items()), key=lambda p: -p[1]
    )


def _json_logprob(logprob: float) -> float:
    return max(float(logprob), IMPOSSIBLE)


def _not_reported(what: str, option: str) -> BadRequest:
    return BadRequest(
        f"This engine does not report {what}. Ask without {option}.", code="unsupported_parameter"
    )
