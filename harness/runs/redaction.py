"""Takes secrets out of what a run records about its origin. A run gets passed around."""

import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

REDACTED = "***"
_MIN_SECRET_LENGTH = 6
"""A shorter value, such as `true`, would be replaced in text that has nothing to do with it."""
_SECRET_FILES = (
    *(".env*", "*.env", "*credential*", "secret", "secret.*", "*secrets*", "*token", "token.*"),
    *("*.pem", "*.key", "*.p12", "*.pfx", "*.ppk", "*.jks", "*.keystore", "*service?account*.json"),
    *("id_rsa*", "id_dsa*", "id_ecdsa*", "id_ed25519*", ".ssh", ".aws", ".gnupg", ".kube"),
    *(".netrc", ".pypirc", ".npmrc", ".pgpass", ".htpasswd", ".s3cfg", "kaggle.json"),
)
_SECRET_NAME = re.compile(
    r"(token|secret|password|passwd|passphrase|credentials?|(api|access|private|license)[_-]?key)"
    r"(?![a-z])|(?<![a-z])(auth|authorization)$",
    re.IGNORECASE,
)
_SECRET_ENDINGS = ("_KEY", "_PASS", "_PWD", "_PAT")
"""These mark a secret only in a variable or an option. Ordinary code has `sort_key` too."""
_URL_USER = re.compile(
    r"(?<=://)(?!git@)(?:[^\s/\"'<>]+|[^\s/:\"'<>]++:(?!\d+/)[^\s@\"'<>]{1,200})@"
)
_URL_PARAMETER = re.compile(r"(?<=[?&])([\w.-]++)=[^\s&#\"'<>]+")
_PRIVATE_KEY = re.compile(
    r"(-----BEGIN [A-Z ]*PRIVATE KEY-----).*?(?=-----END |\ndiff --git |\n?\Z)", re.DOTALL
)
_BEARER = re.compile(r"(?<=Bearer )[\w.~+/=-]{12,}")
_NAME = r"(?<![\w.-])(?P<name>[\w.-]++)[\"']?\]?[ \t]*+[=:][ \t]*+"
# In code, a value is a literal if it is quoted, or is a line's last word and has a digit.
_ASSIGNED_IN_FILE = re.compile(
    _NAME + r"(?=[\"']?(?P<value>(?<=[\"'])[^\"'\s]{6,2000}+(?=[\"'])"
    r"|(?=[A-Za-z_+/=-]{0,200}+\d)[\w+/=-]{8,2000}+(?=[ \t\r]*+(?:$|#))))",
    re.MULTILINE,
)
_QUOTED = r"[\"'](?P<value>[^\"'\s]{6,2000}+)[\"']"
_WORD = r"(?P<value>[^\s\"'$(){}<>\[\],;-][^\s\"'(){}\[\],;]{5,2000}+)"
_ALSO_IN_FILE = [
    re.compile(rf"(?<![\w.-]){pattern}", re.MULTILINE)
    for pattern in (
        rf"(?P<name>\w++): [\w\[\]| ]{{1,40}}= {_QUOTED}",  # With a type annotation.
        rf"(?P<name>\w++)[\"'], *+{_QUOTED}",  # As in `setdefault`.
        rf"-?(?P<name>[A-Z0-9_]++)={_WORD}(?!\S)",  # A variable in a script.
        rf"(?P<name>--[\w-]++)[ =][\"']?{_WORD}",  # An option in a script.
        rf"(?P<name>[\w.-]++): ++(?=\S{{0,200}}\d){_WORD}[ \t\r]*+(?:$|#)",  # In YAML.
    )
]
_ASSIGNED_IN_ARGUMENT = re.compile(
    _NAME + r"(?=[\"']?(?P<value>(?<=\")[^\"]+|(?<=')[^']+|[^\s,}\"']+))"
)


def is_secret_file(path: str) -> bool:
    parts = path.lower().split("/")
    return any(fnmatchcase(part, pattern) for part in parts for pattern in _SECRET_FILES)


def remote_address(address: str) -> str:
    """A git remote's address without its user, password and query. The user `git` is kept."""
    scheme, separator, rest = address.partition("://") if "://" in address else ("", "", address)
    user = "git@" if re.match(r"git@[^@]*$", rest) else ""
    rest = re.split(r"[?#]", re.sub(r"^[^/]*@", "", rest))[0]
    return f"{scheme}{separator}{user}{rest.rpartition('@')[2]}"


class Redactor:
    """Knows the secrets in this process's environment and on a command line."""

    def __init__(self, command: Sequence[str]) -> None:
        values = {
            value
            for name, value in os.environ.items()
            if _SECRET_NAME.search(name) or name.upper().endswith(_SECRET_ENDINGS)
        }
        self._command = []
        for previous, argument in zip(["", *command], command, strict=False):
            spans = _secret_spans(previous, argument)
            values.update(argument[start:end] for start, end in spans)
            self._command.append(_blanked(argument, spans))
        # A diff puts a sign before each line of a value.
        lines = {line.strip() for value in values for line in value.splitlines()}
        long_enough = (line for line in lines if len(line) >= _MIN_SECRET_LENGTH)
        self._values = sorted(long_enough, key=len, reverse=True)

    def command(self) -> list[str]:
        return [self.text(argument) for argument in self._command]

    def text(self, text: str) -> str:
        text = _PRIVATE_KEY.sub(rf"\1{REDACTED}", text)
        for value in self._values:
            text = text.replace(value, REDACTED)
        text = _BEARER.sub(REDACTED, _URL_USER.sub(f"{REDACTED}@", text))
        text = _URL_PARAMETER.sub(_redacted_parameter, text)
        patterns = _ASSIGNED_IN_FILE, *_ALSO_IN_FILE
        return _blanked(text, sorted(s for each in patterns for s in _assigned_secrets(each, text)))


def _secret_spans(previous: str, argument: str) -> list[tuple[int, int]]:
    """Where an argument has a secret: `--token X`, `a.token=X` or `a={token: X}`."""
    if re.fullmatch(r"-[\w.-]+", previous) and _is_secret_option(previous):
        return [(0, len(argument))] * (not argument.startswith("--"))
    if (match := re.match(r"(?:--set=)?([\w.-]+)=", argument)) and _is_secret_option(match[1]):
        return [(match.end(), len(argument))]
    return _assigned_secrets(_ASSIGNED_IN_ARGUMENT, argument)


def _is_secret_option(name: str) -> bool:
    has_ending = name.startswith("-") and name.upper().replace("-", "_").endswith(_SECRET_ENDINGS)
    return has_ending or bool(_SECRET_NAME.search(name))


def _assigned_secrets(pattern: re.Pattern[str], text: str) -> list[tuple[int, int]]:
    matches = pattern.finditer(text)
    return [match.span("value") for match in matches if _SECRET_NAME.search(match["name"])]


def _blanked(text: str, spans: list[tuple[int, int]]) -> str:
    parts, position = [], 0
    for start, end in spans:
        if start >= position:
            parts += [text[position:start], REDACTED]
        position = max(position, end)
    return "".join([*parts, text[position:]])


def _redacted_parameter(match: re.Match[str]) -> str:
    name = match[1]
    is_secret = _SECRET_NAME.search(name) or name.lower().endswith(("key", "sig", "signature"))
    return f"{name}={REDACTED}" if is_secret else match[0]
