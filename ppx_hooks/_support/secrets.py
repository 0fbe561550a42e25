"""Keep passwords and keys out of what a run records, since people share those records."""

import os
import re
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

MASK = "***"

_ALWAYS = re.compile(r"(password|passwd|passphrase|secret|credential|apikey|authorization)s?|pwd")
# In machine learning most tokens and keys are no secrets: eos_token, max_tokens, label_key.
_QUALIFIERS = {"api", "access", "account", "auth", "bearer", "private", "hf", "hub", "wandb"}
_RANDOM = re.compile(r"(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{16}", re.IGNORECASE)
_BY_FORM = re.compile(
    r"""(?<![A-Za-z0-9])(?:
        (?:hf|gh[pousr])_[A-Za-z0-9]{20,} | (?:github_pat_|glpat-|wandb_v1_|xox[a-z]-)[\w-]{16,}
        | sk-(?:proj-|ant-[a-z0-9]{1,8}-)[\w-]{20,} | sk-[A-Za-z0-9]{20,}
        | (?:AKIA|ASIA)[A-Z0-9]{16} | AIza[\w-]{35} | dapi[0-9a-f]{32}
        | (?<![_-])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*
    )
    | -----BEGIN[ A-Z]{0,20}PRIVATE[ ]KEY-----[\s\S]*
    | (?<=Bearer[ ])\S+
    | (?<=://)[^/\s]{1,512}(?=@)
    | (?<=hooks\.slack\.com/)\S+ | (?<=/api/webhooks/)\S+
    | (?<=[?&]sig=)[^&\s]+ | (?<=ignature=)[^&\s]+""",
    re.VERBOSE,
)
# A name with its value inside a longer text: in a URL, a connection string, JSON or a command.
_ASSIGNMENT = re.compile(
    r"""(?<![\w.-])([\w.-]{1,80})(["']?[ ]?[=:][ ]?["']?)(?=([^\s&;,"']{1,512}))"""
)
_SHORTEST_KNOWN = 8  # Anything shorter would be found inside harmless text.


def is_secret(name: str, value: Any) -> bool:
    """Return whether a setting's name, with the form of its value, marks it as a secret."""
    if value is None or value == "" or isinstance(value, bool):
        return False
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    if words[-1:] in (["file"], ["path"], ["dir"], ["name"]) or name in ("PWD", "OLDPWD"):
        return False
    if any(_ALWAYS.fullmatch(word) for word in words):
        return True
    if not isinstance(value, str) or not words or not words[-1].endswith(("token", "key", "auth")):
        return False
    is_opaque = words[-1] != "key" and re.fullmatch(r"[\w./+=:-]{16,}", value)
    return bool(_QUALIFIERS.intersection(words) or is_opaque or _RANDOM.search(value))


class Masker:
    """Masks secrets. One that it has met by name, or in the environment, is masked everywhere."""

    # All maskers share these, so a secret of the config is masked in a later error's text too.
    _known: ClassVar[set[str]] = set()

    def __init__(self) -> None:
        for name, value in os.environ.items():
            if not re.fullmatch(r"[a-z]{,15}", value):  # A plain word would mask settings' names.
                self.note(name, value)

    def note(self, name: str, value: Any) -> bool:
        """Return whether a setting is a secret, and remember it if so."""
        found = is_secret(name, value)
        if found and isinstance(value, str) and len(value) >= _SHORTEST_KNOWN:
            self._known.add(value)
        return found

    def text(self, text: str) -> str:
        """Return a text with a mask in place of each secret in it."""
        spans = [m.span(3) for m in _ASSIGNMENT.finditer(text) if self.note(m[1], m[3])]
        spans += [match.span() for match in _BY_FORM.finditer(text)]
        for secret in list(self._known):
            spans += [match.span() for match in re.finditer(re.escape(secret), text)]
        return _masked(text, spans)

    def command(self, arguments: Sequence[str]) -> list[str]:
        """Return a command line, masked: ``--token X``, ``--token=X`` and ``hub.token=X``."""
        masked = []
        for before, argument in zip(["", *arguments], arguments, strict=False):
            name, equals, value = argument.partition("=")
            is_value = before.startswith("-") and "=" not in before and argument[:2] != "--"
            if is_value and self.note(before, argument):
                masked.append(MASK)
            elif equals and re.fullmatch(r"[\w.+-]+", name) and self.note(name, value):
                masked.append(f"{name}={MASK}")
            else:
                masked.append(argument)
        return [self.text(argument) for argument in masked]


def _masked(text: str, spans: Iterable[tuple[int, int]]) -> str:
    pieces, done = [], 0
    for start, end in sorted(spans):
        if start >= done:
            pieces += [text[done:start], MASK]
        done = max(done, end)
    return "".join(pieces) + text[done:]
