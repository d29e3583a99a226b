"""Tells secrets from ordinary values, and blanks those that this process knows."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

BLANK = "***"
_MIN_LENGTH = 6
"""A shorter value would be blanked in text that has nothing to do with it."""
_ALWAYS = (
    r"passwords?|passwd|passphrase|authorization|(?:client|app|api)[_-]?secret"
    r"|(?:api|access|secret|private|licen[cs]e|account)[_-]?keys?|(?:api|access|auth)[_-]?token"
)
_OFTEN = r"token|secrets?|credentials?|creds|auth|bearer|cookie|pass|pwd|pw|pat|webhook"
_VARIANT = r"(?:_?\d+|_(?:prod|production|dev|test|staging|local|old|new|base|value|str))*"
_ALWAYS_SECRET = re.compile(rf"(?:{_ALWAYS}){_VARIANT}$")
_OFTEN_SECRET = re.compile(rf"(?:^|_)(?:{_OFTEN}){_VARIANT}$")
_OF_A_GAME = re.compile(r"^secret:[a-z]{1,12}$|token:[<\[].*[>\]]$")
"""A name and its value. A game may have a token or a secret too, which is a word or a mark."""
_HINT = re.compile(r"key|token|pass|secret|auth|cred|licen[cs]e|jwt|hook|login")
_RANDOM = re.compile(r"(?=(?:[^\W\d_]*+\d++){3})(?=.*[A-Za-z])[^\W_]{10}|(?:[A-Z\d]{4,8}-){3}")
"""A long word with digits all through it, or a licence's groups."""
_FIELD = re.compile(r"[A-Z]?[a-z]++(?:(?:[_./ -][a-z]*+|[A-Z][a-z]++)\d?\d?)*+")
"""Most keys name one, as `obs_key: agent_0_position` does."""
_GROUP = re.compile(r"(?:^|_)(?:secrets|credentials?|creds|auth|passwords|api_?keys)$")
_VALUE = r"[^\s&;#\"'<>]"
_WITHIN_TEXT = re.compile(
    r"://[^\s/:@\"']{0,200}+:(?!\d+/)([^\s/\"']{1,500}|[^\s@\"']{1,500}+)@"
    r"|://([^\s/:@\"']{10,500}+)@"
    rf"|(?i:(?<![a-z])(?:{_ALWAYS}|pwd)=({_VALUE}++))"
    rf"|(?i:(?:(?<![a-z])(?:token|secret)|[?&](?:key|sig|auth|appid)|signature)=({_VALUE}{{6,}}+))"
    rf"|(?i:--[\w-]{{0,30}}?(?:{_ALWAYS}|token|secret) ({_VALUE}{{6,}}+))"
    rf"|(?i:(?<![a-z])(?:{_ALWAYS}|token)[\"']: *+[\"']([^\"']{{4,500}}+))"
    rf"|(?i:(?<![a-z])(?:{_ALWAYS}): (?:Basic |Bearer |Token )?+({_VALUE}{{6,}}+))"
    r"|\bBearer ([\w.~+/=-]{8,}+)"
    r"|(?<![^\s\"'])\w{1,64}+:([^\s@/]{1,500}+)@(?:tcp|unix)\("
    r"|://[^\s\"']{0,100}?hooks?\b[^\s\"']{0,200}/([\w-]{16,}+)"
    r"|(?<![\w-])(eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*+)"
    r"|(?<![\w-])((?:sk-|ghp_|github_pat_|glpat-|xox[bp]-)[\w-]{20,}+|AKIA[A-Z0-9]{16}|hf_[^\W_]{30,}+)"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----([^-]++)"
)
_IN_BRACKETS = re.compile(r"""(?<![\w-])([\w-]++)["']?: *+("[^"]*+"|'[^']*+'|[^\s,{}\[\]]++)""")
_CREDENTIALS_FILE = re.compile(
    r"(?i)/(\.env[^/]*|[^/]*\.(env|pem|key|p12|pfx|ppk|jks|keystore)|id_(rsa|dsa|ecdsa|ed25519)[^/]*"
    r"|[^/]*(credential|secrets|password|api_?key|service.?account)[^/]*|kaggle\.json"
    r"|([^/]*[-_.])?(token|creds)(\.[^/.]*)?|\.(netrc|pypirc|npmrc|pgpass|htpasswd|s3cfg)"
    r"|(\.(ssh|aws|gnupg|kube|docker)|secrets|credentials)/.*)$"
)
_MAY_BE_SECRET = re.compile(r"key|pass|pw|token|secret|auth|cred|bearer|://|sk-|ghp_|akia|hf_")
_ASSIGNMENT = re.compile(
    r"(?<![\w.-])([\w.-]{2,60}+)[\"']?[ \t]*+[=:][ \t]*+([\"']?)([^\s\"',]{6,}+)"
)
_SMALL_FILE = 1 << 17
_known: set[str] = set()


def is_secret(names: Sequence[str], value: object) -> bool:
    """Whether the whole value is one. `names` are those of its blocks, and last its own."""
    *blocks, name = map(_snake_case, names)
    if not isinstance(value, str):
        return type(value) is int and value > 999 and bool(_ALWAYS_SECRET.search(name))
    if _ALWAYS_SECRET.search(name):
        is_one = value.lower() not in ("", "none", "null")
    elif _OFTEN_SECRET.search(name) or any(map(_GROUP.search, blocks)):
        is_one = len(value) >= _MIN_LENGTH and (
            not _OF_A_GAME.search(f"{name}:{value}") or bool(blocks and _GROUP.search(blocks[-1]))
        )
    elif name.rpartition("_")[2] == "key":
        is_one = len(value) >= 10 and not _FIELD.fullmatch(value)
    else:
        is_one = bool(_HINT.search(name) and "/" not in value and _RANDOM.search(value[:200]))
    return is_one and not ("\0" not in value and os.path.exists(value))


def has_secret_name(name: str) -> bool:
    """Whether it is called as a secret may be, or as the file of one, such as `token_file`."""
    name = re.sub(r"_(file|path)$", "", _snake_case(name))
    return bool(_ALWAYS_SECRET.search(name) or _OFTEN_SECRET.search(name))


def spans_within(text: str) -> Iterator[tuple[int, int]]:
    """Where a text has a URL's password, a `token=...`, or a key of a well-known form."""
    return (found.span(found.lastindex or 0) for found in _WITHIN_TEXT.finditer(text))


def is_credentials_file(path: str) -> bool:
    """Whether it is named as one. The path begins with a slash."""
    return not path.endswith((".py", ".so")) and bool(_CREDENTIALS_FILE.search(path))


def is_in_file(path: str | Path) -> bool:
    """Whether a file holds a secret. Only a small one is searched, as one of settings would be."""
    if os.path.getsize(path) > _SMALL_FILE:
        return False
    text = Path(path).read_bytes().decode(errors="replace")
    if blanked(text) != text:
        return True
    if not _MAY_BE_SECRET.search(text.lower()):  # This is ten times as fast as the rest.
        return False
    is_code = str(path).endswith(".py")  # There only a value in quotes is a literal.
    for name, quote, value in _ASSIGNMENT.findall(text):
        is_plain = (
            re.fullmatch(r"[a-z_]+|\$\{.*", value)
            and not re.search("pass|pw", name.lower())
            and not is_secret([name], "x")
        )
        if (quote or not is_code) and not is_plain and is_secret([name], value):
            return True
    return not is_code and any(spans_within(text))


def remember(secret: str) -> None:
    """Blank this from now on, and a password within it, also as `repr` and JSON write them."""
    for text in (secret, *(secret[start:end] for start, end in spans_within(secret))):
        is_distinct = len(text) >= 4 and not (text.isdecimal() or text.isalpha())
        if len(text) >= _MIN_LENGTH or (is_distinct and text.isalnum()):
            _known.update((text, repr(text)[1:-1], json.dumps(text)[1:-1]))


@lru_cache(maxsize=100)
def remember_file(path: str) -> None:
    """Blank what may be secret in a file of credentials."""
    with suppress(OSError), open(path, errors="replace") as file:
        text = file.read(_SMALL_FILE)
        values = [
            value for name, _, value in _ASSIGNMENT.findall(text) if _HINT.search(name.lower())
        ]
        for value in [*values, *(words if len(words := text.split()) == 1 else ())]:
            remember(value)


def remembered() -> set[str]:
    """For another process to `adopt`."""
    return set(_known)


def adopt(secrets: set[str]) -> None:
    _known.update(secrets)


def known() -> list[str]:
    """Those that were remembered and those in the environment, the longest first."""
    found = set(_known)
    for name, value in list(os.environ.items()):
        found.update(_in_variable(name, value))
    return sorted(found, key=len, reverse=True)


def blanked(text: str) -> str:
    for secret in known():
        text = text.replace(secret, BLANK)
    return text


def blanked_bytes(content: bytes) -> bytes:
    """The length stays the same."""
    for secret in map(os.fsencode, known()):
        content = content.replace(secret, b"*" * len(secret))
    return content


def blank_file(file: Path, start: int = 0) -> int:
    """Blank a file in place, while others may append to it. Returns where to go on from."""
    overlap, step = 1 << 13, 1 << 22
    with file.open("r+b", buffering=0) as stream:
        while True:
            content = os.pread(stream.fileno(), step + overlap, start)
            if (clean := blanked_bytes(content)) != content:
                os.pwrite(stream.fileno(), clean, start)
            if len(content) < step + overlap:
                return start + max(0, len(content) - overlap)
            start += step


def blanked_command(command: Sequence[str]) -> list[str]:
    """Also without what follows `--token`, `a.token=` and the like, however short that is."""
    found = []
    for previous, argument in zip(["", *command], command, strict=False):
        name, equals, value = argument.removeprefix("--set=").partition("=")
        if previous.startswith("-") and "=" not in previous and is_secret([previous], argument):
            argument = BLANK
        elif equals and is_secret([name], value):
            argument = argument.removesuffix(value) + BLANK
        argument = _IN_BRACKETS.sub(_blanked_entry, argument)
        for start, end in reversed(list(spans_within(argument))):
            argument = argument[:start] + BLANK + argument[end:]
        found.append(blanked(argument))
    return found


def _blanked_entry(entry: re.Match[str]) -> str:
    is_one = is_secret([entry[1]], entry[2].strip("\"'"))
    return entry[0].removesuffix(entry[2]) + BLANK if is_one else entry[0]


@lru_cache(maxsize=1024)
def _in_variable(name: str, value: str) -> list[str]:
    parts = [value[start:end] for start, end in spans_within(value)]
    return [v for v in ([value] if is_secret([name], value) else parts) if len(v) >= _MIN_LENGTH]


@lru_cache(maxsize=1024)
def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", name[-100:]).lower()
