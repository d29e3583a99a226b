"""Tells secrets from ordinary values, and blanks those that this process knows."""

import os
import re
from collections.abc import Iterator, Sequence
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
_ALWAYS_SECRET = re.compile(rf"(?:{_ALWAYS})$")
_OFTEN_SECRET = re.compile(rf"(?:^|_)(?:{_OFTEN})$")
"""A game may have a token or a secret too, but its value is short."""
_GROUP = re.compile(r"(?:^|_)(?:secrets|credentials?|creds|auth|passwords|api_?keys)$")
_VALUE = r"[^\s&;#\"'<>]"
_WITHIN_TEXT = re.compile(
    r"://[^\s/:@\"']{0,200}+:(?!\d+/)([^\s/\"']{1,500}|[^\s@\"']{1,500}+)@"
    r"|://([^\s/:@\"']{10,500}+)@"
    rf"|(?i:(?<![a-z])(?:{_ALWAYS}|pwd)=({_VALUE}++))"
    rf"|(?i:(?:(?<![a-z])(?:token|secret)|[?&](?:key|sig|auth)|signature)=({_VALUE}{{6,}}+))"
    rf"|(?i:--[\w-]{{0,30}}?(?:{_ALWAYS}|token|secret) ({_VALUE}{{6,}}+))"
    r"|\bBearer ([\w.~+/=-]{8,}+)"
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
_known: set[str] = set()


def is_secret(names: Sequence[str], value: object) -> bool:
    """Whether the whole value is one. `names` are those of its blocks, and last its own."""
    *blocks, name = map(_snake_case, names)
    if not isinstance(value, str):
        return type(value) is int and value > 999 and bool(_ALWAYS_SECRET.search(name))
    if _ALWAYS_SECRET.search(name):
        is_one = value.lower() not in ("", "none", "null")
    elif _OFTEN_SECRET.search(name) or any(map(_GROUP.search, blocks)):
        is_one = len(value) >= _MIN_LENGTH
    else:  # Most keys name a field, as `obs_key: agent_0_position` does.
        is_random = len(value) >= 10 and not re.fullmatch(
            r"[a-z]++(?:[_./ -][a-z]*+\d?\d?)*+", value
        )
        is_one = is_random and name.rpartition("_")[2] == "key"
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
    if os.path.getsize(path) > 1 << 17:
        return False
    text = Path(path).read_bytes().decode(errors="replace")
    if blanked(text) != text:
        return True
    if not _MAY_BE_SECRET.search(text.lower()):  # This is ten times as fast as the rest.
        return False
    is_code = str(path).endswith(".py")  # There only a value in quotes is a literal.
    for name, quote, value in _ASSIGNMENT.findall(text):
        is_plain = re.fullmatch(r"[a-z_]+|\$\{.*", value) and not is_secret([name], "x")
        if (quote or not is_code) and not is_plain and is_secret([name], value):
            return True
    return not is_code and any(spans_within(text))


def remember(secret: str) -> None:
    """Blank this from now on, and a password within it, also as `repr` writes them."""
    for text in (secret, *(secret[start:end] for start, end in spans_within(secret))):
        _known.update(each for each in (text, repr(text)[1:-1]) if len(each) >= _MIN_LENGTH)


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
