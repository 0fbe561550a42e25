"""Keep passwords and keys out of what a run records, since people share those records."""

import os
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

MASK = "***"

_ALWAYS = re.compile(
    r"[a-z]*(password|passwd|passphrase|secret|credential|apikey|authorization)s?(key)?|pwd"
)
# In machine learning most tokens and keys are no secrets: eos_token, max_tokens, label_key.
_PERHAPS = re.compile(r"[a-z]*(token|key|auth)s?|pass|pw")
_QUALIFIERS = {"api", "access", "account", "auth", "bearer", "private", "hf", "hub", "wandb", "db"}
_RANDOM = re.compile(r"(?i)(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{16}|[a-f\d]{8}(-[a-f\d]{4}){3}")
# A vocabulary's token is a word or stands in brackets, as eos_token and <extra_id_0> do.
_NO_WORD = re.compile(r"(?=.*[\d-])(?=.*[A-Za-z])[\w-]{6,}")
_BY_FORM = re.compile(
    r"""(?<![A-Za-z0-9])(?:
        (?:hf|gh[pousr])_[A-Za-z0-9]{20,} | (?:github_pat_|glpat-|wandb_v1_|xox[a-z]-)[\w-]{16,}
        | sk-(?:proj-|ant-[a-z0-9]{1,8}-)[\w-]{20,} | sk-[A-Za-z0-9]{20,}
        | (?:AKIA|ASIA)[A-Z0-9]{16} | AIza[\w-]{35} | dapi[0-9a-f]{32}
        | (?<![_-])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*
    )
    | -----BEGIN[ A-Z]{0,20}PRIVATE[ ]KEY-----[\s\S]*
    | (?<=Bearer[ ])\S+
    | (?<=Basic[ ]|Token[ ])(?=[A-Za-z+/]{0,64}\d)[A-Za-z0-9+/=]{16,}
    | (?<=://)(?:[^/\s]{1,512}|[^/\s:]{1,128}:(?!\d+/)[^\s@]{1,512})(?=@)
    | (?<=hooks\.slack\.com/)\S+ | (?<=/api/webhooks/)\S+
    | (?<=[?&]sig=)[^&\s]+ | (?<=ignature=)[^&\s]+""",
    re.VERBOSE,
)
# A name with its value inside a longer text: in a URL, a connection string, JSON or a command.
_ASSIGNMENT = re.compile(
    r"""(?<![\w.-])(?=
        (?P<name>[\w.-]{1,80})
        (?: ["']?[ ]{0,4}[=:][ ]{0,4} | (?P<gap>[ ]{1,4}|["'],[ ]?)(?!["']?--) )
        (?: "(?P<double>[^"\n]{1,512})" | '(?P<single>[^'\n]{1,512})'
          | ["']?(?:(?:Basic|Bearer|[Tt]oken)[ ])?(?P<bare>[^\s&;,"']{1,512}) )
    )""",
    re.VERBOSE,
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
    places = [n for n, word in enumerate(words) if _PERHAPS.fullmatch(word)]
    if not places:
        return False
    is_last, is_one = places[-1] == len(words) - 1, not words[-1].endswith(("keys", "tokens"))
    is_qualified = any(n and words[n - 1] in _QUALIFIERS for n in places)
    if not isinstance(value, str):
        return isinstance(value, int) and is_qualified and is_last and is_one
    is_opaque, is_random = re.fullmatch(r"[\w./+=:-]{16,}", value), _RANDOM.search(value)
    if not is_last:  # It may be api_key_openai, and it may be hf_token_column or key_cache.
        return bool(is_opaque and (is_qualified or (is_random and "/" not in value)))
    if is_qualified or is_random:
        return True
    if words == ["token"] and re.fullmatch(r"\w+", value) and len(value) >= _SHORTEST_KNOWN:
        return True  # A vocabulary's token has more to its name, as in pad_token.
    is_token = words[-1].endswith(("token", "auth"))
    is_token = is_token and bool(is_opaque or _NO_WORD.fullmatch(value))
    return is_token or bool(is_one and _QUALIFIERS.intersection(words))


class Masker:
    """Masks secrets. One that it has met by name is masked everywhere.

    It has met those of the environment and of the command line from the start.
    """

    # All maskers share these, so a secret of the config is masked in a later error's text too.
    _known: ClassVar[set[str]] = set()

    def __init__(self) -> None:
        for name, value in os.environ.items():
            if not re.fullmatch(r"[a-z]{,15}", value):  # A plain word would mask settings' names.
                self.note(name, value)
        self.command(sys.orig_argv)

    def note(self, name: str, value: Any) -> bool:
        """Return whether a setting is a secret, and remember it if so."""
        found = is_secret(name, value)
        if found and isinstance(value, str) and len(value) >= _SHORTEST_KNOWN:
            self._known.add(value)
        return found

    def text(self, text: str) -> str:
        """Return a text with a mask in place of each secret in it."""
        spans = [match.span() for match in _BY_FORM.finditer(text)]
        for match in _ASSIGNMENT.finditer(text):
            name, value = match["name"], str(match.lastgroup)
            # Only an option has its value after a mere gap. After any other word comes prose.
            if (not match["gap"] or name.startswith("-")) and self.note(name, match[value]):
                spans.append(match.span(value))
        for secret in list(self._known):
            spans += [match.span() for match in re.finditer(re.escape(secret), text)]
        return _masked(text, spans)

    def command(self, arguments: Sequence[str]) -> list[str]:
        """Return a command line, masked: ``--token X``, ``--token=X`` and ``hub.token=X``."""
        masked, option = [], ""
        for argument in arguments:
            name, equals, value = argument.partition("=")
            if option and argument[:2] != "--" and self.note(option, argument):
                masked.append(MASK)
                option = option if option.endswith("s") else ""  # --api-keys takes several.
                continue
            is_assigned = equals and re.fullmatch(r"[\w.+-]+", name) and self.note(name, value)
            masked.append(f"{name}={MASK}" if is_assigned else argument)
            option = argument if argument.startswith("-") and not equals else ""
        return [self.text(argument) for argument in masked]


def _masked(text: str, spans: Iterable[tuple[int, int]]) -> str:
    pieces, done = [], 0
    for start, end in sorted(spans):
        if start >= done:
            pieces += [text[done:start], MASK]
        done = max(done, end)
    return "".join(pieces) + text[done:]
