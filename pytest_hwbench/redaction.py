"""Taking secrets out of all that is shown or stored.

A process calls `learn` with each command that it is given, and reads its environment by itself.
`redact` then takes those values out of any text, however a script came to print them.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar
from urllib.parse import quote, unquote

from pytest_hwbench import credentials
from pytest_hwbench.credentials import MASK, Span

T = TypeVar("T")

_LEAST_LENGTH = 6
"""Anything shorter turns up in ordinary text by chance."""
_PLAIN = r"[A-Za-z][a-z_-]{0,10}|[\d.]{1,11}"
"""A word or a number, which may also be a part of a path, an id or a figure."""
_ESCAPE_DEPTH = 3
"""The debug log has JSON arguments, inside JSON, quoted for a shell."""
_IDENTITIES = ("id", "key", "commit")
"""The fields by which a case, its baseline and its code are found again."""

_NAME_BEFORE = r"(?i:token|key|pass\w*|pwd?|secret|auth\w*|cred\w*)[\\\"']*[=:,\s]+[\\\"']*"
_CUT_BEFORE = r"(^|[\n\"'`]|\.\.\.|\\n)\Z"
_CUT_AFTER = r"\Z|[\n\"'`]|\.\.\.|\\n"

_unread: list[object] = []
_secrets: set[str] = set()


def learn(*given: object) -> None:
    """Note the secrets in commands' words, in arguments by name, or in an environment."""
    # They are read when first needed, so that a pytest run with no benchmark pays nothing.
    _unread.extend(given)


def redact(value: T) -> T:
    """A text, or the texts in a JSON value, without any secret that this process knows of."""
    redacted: T = _redact(value, _known())
    return redacted


def redact_command(words: Sequence[str]) -> list[str]:
    """A command's words without secrets, even those that are too short to look for in text."""
    learn(words)
    return redact([_masked(word, spans) for word, spans in credentials.in_command(words)])


def _known() -> tuple[str, ...]:
    # Each time, since a fixture or a conftest file may have set a variable.
    for name, value in os.environ.copy().items():
        _secrets.update(_in_variable(name, value))
    with suppress(IndexError):
        while True:  # Threads share the list, so it can empty between a check and a pop.
            _secrets.update(_found_in(_unread.pop()))
    return tuple(_secrets)


@cache
def _in_variable(name: str, value: str) -> tuple[str, ...]:
    return tuple(_found_in(value, name))


def _found_in(value: object, name: str = "") -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _found_in(item, str(key))
    elif isinstance(value, list | tuple):
        words = [item if isinstance(item, str) else "" for item in value]
        for word, spans in credentials.in_command(words):
            yield from _spellings_at(word, spans)
        for item in value:
            yield from _found_in(item, name)
    elif isinstance(value, str | int):
        text = str(value)
        yield from _spellings_at(text, credentials.in_value(name, text))
        if start := re.search(r"[{\[]", text):
            with suppress(ValueError, RecursionError):
                yield from _found_in(json.loads(text[start.start() :]), name)


def _spellings_at(text: str, spans: Iterable[Span]) -> Iterator[str]:
    for start, end in spans:
        secret = text[start:end]
        parts = {secret, secret.strip(), unquote(secret), quote(os.fsencode(secret), safe="")}
        if login := re.fullmatch(r"[\w.@-]+:(?!//)(\S+)", secret):  # As in `--auth user:password`.
            parts.add(login[1])
        # Output that was cut at both ends may hold only the middle of a private key.
        parts.update(re.findall(r"(?m)^[\w+/=]{16,}$", secret))
        for _ in range(_ESCAPE_DEPTH):
            parts.update([escaped for part in parts for escaped in _escapes(part)])
        yield from parts - {"", MASK}


def _escapes(text: str) -> list[str]:
    return [
        json.dumps(text)[1:-1],
        json.dumps(text, ensure_ascii=False)[1:-1],
        repr(text)[1:-1],
        repr(f'"{text}')[2:-1],  # Beside a double quote, repr escapes the single ones.
        text.replace("'", "'\"'\"'"),
    ]


def _redact(value: Any, secrets: tuple[str, ...]) -> Any:
    if isinstance(value, str):
        return _redact_text(value, secrets)
    if isinstance(value, list | tuple):
        return type(value)(_redact(item, secrets) for item in value)
    if isinstance(value, dict):
        return {
            name: item if name in _IDENTITIES else _redact(item, secrets)
            for name, item in value.items()
        }
    return value


def _redact_text(text: str, secrets: tuple[str, ...]) -> str:
    spans = list(credentials.by_shape(text))
    for secret in secrets:
        if _is_distinctive(secret):
            spans += _whole_or_cut(secret, text)
        elif secret in text:
            spans += _standing_alone(secret, text)
    return _masked(text, spans)


def _is_distinctive(text: str) -> bool:
    return len(text) >= _LEAST_LENGTH and not re.fullmatch(_PLAIN, text)


def _standing_alone(secret: str, text: str) -> Iterator[Span]:
    """Where a short or plain value stands for itself: after a secret's name, or in prose."""
    value = f"({re.escape(secret)})"
    ends = r"(?![\w/\[-]|\.\w)"
    patterns = [f"{_NAME_BEFORE}{value}{ends}", f":{value}@"]
    if len(secret) >= _LEAST_LENGTH and re.search(r"\s", text):
        patterns.append(rf"(?<![\w/.\[-])(?<!::){value}{ends}")
    for pattern in patterns:
        for match in re.finditer(pattern, text):
            yield match.span(1)


def _whole_or_cut(secret: str, text: str) -> Iterator[Span]:
    """Where a secret is, or the end of it that is left after output or a line was cut short."""
    for start in _positions(secret[:_LEAST_LENGTH], text):
        head = _common_start(secret, text[start : start + len(secret)])
        end = start + len(head)
        is_cut = re.compile(_CUT_AFTER).match(text, end)
        if head == secret or (is_cut and _is_distinctive(head)):
            yield start, end
    for position in _positions(secret[-_LEAST_LENGTH:], text):
        end = position + _LEAST_LENGTH
        tail = _common_start(secret[::-1], text[max(0, end - len(secret)) : end][::-1])[::-1]
        start = end - len(tail)
        is_cut = re.search(_CUT_BEFORE, text[max(0, start - 3) : start])
        if is_cut and _is_distinctive(tail):
            yield start, end


def _common_start(first: str, second: str) -> str:
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return first[:index]
    return first[: len(second)]


def _positions(part: str, text: str) -> Iterator[int]:
    position = -1
    while (position := text.find(part, position + 1)) >= 0:
        yield position


def _masked(text: str, spans: Iterable[Span]) -> str:
    pieces: list[str] = []
    done = 0
    for start, end in sorted(spans):
        if start > done or not pieces:  # Spans that overlap or touch share one mask.
            pieces += [text[done:start], MASK]
        done = max(done, end)
    return "".join([*pieces, text[done:]])
