"""Telling which parts of a command, or of the environment, are secret.

A value is secret by its name, as in `--hub-token X`, or by its shape, as a URL's password is.
Patterns stay strings until they are used, because every pytest run imports this.
"""

import os
import re
from collections.abc import Iterator, Sequence

Span = tuple[int, int]

MASK = "SECRET"

# Each pattern's only group is the secret.
_SHAPES = (
    r"://[^\s/:@]*:([^\s/\"]+)@(?!sha256:)",  # A URL's password.
    r"://\w+:(?!\d+/)([\w+=]*/[\w+=/]*)@",  # S3's can have slashes, and are no port and path.
    r"://(\w{20,})@",  # A token in the place of a user.
    r"(?i)[?&](?:[\w-]*signature|sig|[\w-]*access_token|api_?key)=([\w%+/=.~-]+)",
    r"\b(?i:bearer) +((?![a-z]+\b(?![\w~+/-]))[\w.~+/-]{8,}=*)",  # Not "bearer authentication".
    r"\bsshpass +-p *([^\s\"']+)",
    r"(?:hooks\.slack\.com/services|discord\.com/api/webhooks)/([\w/-]+)",
    r"\b(hf_[A-Za-z0-9]{30,})",
    r"\b(gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|glpat-[\w-]{20,})",
    r"\b(sk-(?:proj-|ant-)[\w-]{30,}|sk-[A-Za-z0-9]{30,}|xox[abprs]-[\w-]{20,})",
    r"\b((?:AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{35})\b",
    r"\b(eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]+)",  # A JSON web token.
)

# These patterns see a name in lower case, with `_` between its words.
_SECRET_NAME = (
    r"(token|secrets?|passw(or)?d|passphrase|credentials?"
    r"|(^|_)(pwd|pw|creds|o?auth|authorization|bearer|cookie)"
    r"|(api|access|secret|private|account|auth|license|encryption|signing|wandb)_?keys?"
    r"|(^|db_?|user_|admin_|proxy_|ssh_?)pass)$"
)
_DOUBTFUL_NAME = r"(^|_)(key|pass|pat|signature|sig)$"
_RELATED_NAME = r"(^|_)(token|secret|passw(or)?d|credentials?|auth|(api|access)_?key)_"
# In training, most tokens are a vocabulary's, and most keys are a dictionary's.
_ORDINARY_NAME = (
    r"(^|_)(pad|padding|bos|eos|eot|eod|unk|sep|cls|mask|blank|start|end|stop|special|prefix"
    r"|image|video|audio|class|placeholder|initializer|instance|prompt|first|last|next|new"
    r"|max|min|num|n|per|label|text|input|target|metric|sort|cache|object|public)_(token|key)$"
    r"|^(no|skip|disable)_"
    r"|_(file|path|dir|sock|id|ids|name|url|type|hash|sha|commit|revision)$"
)
# With `--auth none` or `TOKEN=1`, the name is a switch's.
_SETTING = r"(?i)|true|false|yes|no|on|off|none|null|auto|default|(en|dis)abled|-?\d{1,3}(\.\d+)?"
_VOCABULARY_TOKEN = r"<.{1,24}>|\[[A-Z_]+\]"
_FIELD_NAME = r"[A-Za-z]?[a-z]{1,14}\d{0,2}([_./][a-z]{0,14}\d{0,3})*"
_RANDOM = r"(?=.*\d)(?=.*[A-Za-z])[\w+/=-]{16,}"
_KEY_FILES = (".json", ".pem", ".key", ".txt", ".yaml", ".yml")

_ASSIGNMENT = (
    r"(?<![\w.-])(?<!://)"  # A URL's user is no name, even if it is `oauth2`.
    r"(?:(?P<flag>--[\w.-]+) +(?!--)"
    r"|(?P<name>[\w.-]+)(?:[\"']? *= *|[\"'] *: *|:(?![:/]) *))"
)
_QUOTED = r"\"((?:\\.|[^\"\\])*)\"|'([^']*)'"
_SCHEME = r"(?i)(bearer|basic|token) +"


def is_secret(name: str, value: str) -> bool:
    """Whether the value of an option, a variable or a field of this name is a secret."""
    if name == "PWD" or value == MASK or re.fullmatch(_SETTING, value):
        return False
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|[^A-Za-z0-9]+", "_", name).lower()
    name = name.lstrip("_").rstrip("_0123456789")
    if re.search(_ORDINARY_NAME, name) or re.fullmatch(_VOCABULARY_TOKEN, value):
        return False
    if re.search(_SECRET_NAME, name):
        return not _is_path(value)
    if re.search(_DOUBTFUL_NAME, name):
        return not (_is_path(value) or re.fullmatch(_FIELD_NAME, value))
    if re.search(_RELATED_NAME, name):  # As in `HF_TOKEN_WRITE`, but also `--token-mixer`.
        return bool(re.fullmatch(_RANDOM, value)) and not _is_path(value)
    return False


def _is_path(value: str) -> bool:
    # A slash alone says nothing, since base64 has them.
    exists = "/" in value and os.path.exists(value)  # noqa: PTH110 - Path.exists can raise
    return exists or value.startswith(("~/", "./", "../")) or value.endswith(_KEY_FILES)


def by_shape(text: str) -> Iterator[Span]:
    """The secrets that need no name. They can be looked for in any text."""
    for shape in _SHAPES:
        for match in re.finditer(shape, text):
            yield match.span(1)


def in_value(name: str, value: str) -> list[Span]:
    """The secrets in one word, or in one variable's value. `name` is empty if it has none."""
    spans = [*by_shape(value), *_assigned(value)]
    if is_secret(name, value):
        spans.append(_after_scheme(value, 0, len(value)))
    return spans


def in_command(words: Sequence[str]) -> Iterator[tuple[str, list[Span]]]:
    """Each word, with the secrets in it."""
    for before, word in zip(["", *words], words, strict=False):
        # The second form is that of yacs, as in `HUB.TOKEN value`.
        follows_name = re.fullmatch(r"-[\w.-]+|\w+(\.\w+)+", before)
        is_option = re.fullmatch(r"--[a-z].*|-[A-Za-z]", word)
        yield word, in_value(before if follows_name and not is_option else "", word)


def _assigned(text: str) -> Iterator[Span]:
    """The secrets that are named inside a word: an override, JSON, a header or a command."""
    for match in re.finditer(_ASSIGNMENT, text):
        start, end = _value_at(text, match.start(), match.end())
        if is_secret(match["flag"] or match["name"], text[start:end]):
            yield _after_scheme(text, start, end)


def _value_at(text: str, name_start: int, start: int) -> Span:
    if quoted := re.compile(_QUOTED).match(text, start):
        return quoted.span(quoted.lastindex or 0)
    before, rest = text[:name_start], text[start:]
    if not before and text.startswith("-") and text[start - 1] == "=":
        return start, len(text)
    if rest.startswith(("{", "[")):  # What is nested has names of its own.
        return start, start
    # A password can hold any character, so it ends only at what its surroundings call for.
    endings = [r"[,;&\s]\s*[\w.-]+[=:]", r";?$"]
    if "{" in before:
        endings.append(r"[,}]")
    if "?" in before:
        endings.append(r"[&#]")
    if re.search(r"\s", before) or text[start - 1] == " ":
        endings.append(r"[\s\"']")
    secret_start, _ = _after_scheme(text, start, len(text))
    ending = re.compile("|".join(endings)).search(text, secret_start)
    return start, ending.start() if ending else len(text)


def _after_scheme(text: str, start: int, end: int) -> Span:
    """A script may print a header's token without the `Bearer` before it."""
    scheme = re.compile(_SCHEME).match(text, start, end)
    return scheme.end() if scheme else start, end
