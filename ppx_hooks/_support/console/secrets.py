"""Keep passwords and keys out of what a run stores or prints, since people share those records.

Any text that comes from outside the package, such as an error's, goes through `masked` before it
is stored, and before it is shortened.
"""

import os
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, TypeVar

T = TypeVar("T")
MASK = "***"

_ALWAYS = re.compile(
    r"[a-z]*(password|passwd|passphrase|passcode|secret|credential|apikey|authorization)s?(key)?"
    r"|pwd|pswd|creds"
)
# These mark a secret at the end of a name: Cookie and smtp_pass, but not cookie_size or pass_rate.
_AT_THE_END = re.compile(r"(^|_)(cookies?|jwt|bearer|pat|pw|auth|sas|otp)$|pass$")
_OTHER_PASS = re.compile(
    r"(ward|first|second|last|final|single|double|multi|one|two|per|each|num|(^|_)n|max|min"
    r"|low|high|band|all|by|com|sur|train|eval|warmup)_?pass$"
)
# In machine learning most tokens and keys are no secrets: eos_token, max_tokens, label_key.
_PERHAPS = re.compile(r"[a-z]*(token|key|auth)s?|pass|pw|session(id)?")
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
    | (?<=/bot)\d{6,}:[\w-]{20,} | (?<=ignature=)[^&\s]+ | (?<=[Cc]ookie:[ ])[^\n"']+""",
    re.VERBOSE,
)
# No vocabulary's token stands in a URL's query, so there the name is enough.
_IN_QUERY = re.compile(
    r"""(?i)[?&](?:amp;)?(?:[\w.-]{0,40}(?:token|key|keyid|auth|session|ticket)|sig|code)"""
    r"""=([^&\s"']+)"""
)
# A name with its value inside a longer text: in a URL, a connection string, JSON or a command.
_ASSIGNMENT = re.compile(
    r"""(?<![\w.-])(?=
        (?P<name>[\w.-]{1,80})
        (?: (?:["']?,?\s{1,16}["']?[Vv]alue)? ["']?[ ]{0,4}[=:][ ]{0,4}
          | (?P<gap>[ ]{1,4}|["'],[ ]?)(?!["']?--) )
        (?: "(?P<double>[^"\n]{1,512})" | '(?P<single>[^'\n]{1,512})'
          | ["']?(?:(?:Basic|Bearer|[Tt]oken)[ ])?(?P<bare>[^\s&;,"']{1,512}) )
    )""",
    re.VERBOSE,
)
_LABEL = re.compile(r"(?i)[a-z_]*(name|key|header|variable)")
_CONTENT = re.compile(r"(?i)[a-z_]*(values?|val|default)")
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
    if _AT_THE_END.search(joined := "_".join(words)) and not _OTHER_PASS.search(joined):
        # A small number is a count or a switch.
        return isinstance(value, str) or (isinstance(value, int) and value >= 1000)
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
    if words[-1].endswith(("token", "auth")) and (is_opaque or _NO_WORD.fullmatch(value)):
        return True
    return bool(is_one and _QUALIFIERS.intersection(words))


def masked(value: T) -> T:
    """Return a text, or JSON values of any nesting, with a mask in place of each secret."""
    return Masker().value(value)  # type: ignore[no-any-return]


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

    def value(self, value: Any) -> Any:
        """Return JSON values with their texts masked, and each value whose name marks a secret."""
        if isinstance(value, dict):
            # Kubernetes and AWS list settings as {"name": "HF_TOKEN", "value": ...}.
            labels = [str(v) for key, v in value.items() if _LABEL.fullmatch(str(key))]
            return {
                self.value(key): self._named(
                    [str(key), *(labels if _CONTENT.fullmatch(str(key)) else ())], self.value(item)
                )
                for key, item in value.items()
            }
        if not isinstance(value, list | tuple):
            return self.text(value) if isinstance(value, str) else value
        if all(isinstance(item, str) for item in value):  # They may be a program's arguments.
            return self.command(value)
        items = [self.value(item) for item in value]
        if all(isinstance(item, list) and len(item) == 2 for item in items):  # As headers may be.
            return [[name, self._named([str(name)], item)] for name, item in items]
        return items

    def _named(self, names: list[str], value: Any) -> Any:
        """Mask a value, or its parts as in api_keys.openai, if a name marks it as a secret."""
        if isinstance(value, list):
            return [self._named(names, item) for item in value]
        if isinstance(value, dict):
            value = {key: self._named(names, item) for key, item in value.items()}
        return MASK if any(self.note(name, value) for name in names) else value

    def text(self, text: str) -> str:
        """Return a text with a mask in place of each secret in it."""
        spans = [match.span() for match in _BY_FORM.finditer(text)]
        spans += [match.span(1) for match in _IN_QUERY.finditer(text)]
        for match in _ASSIGNMENT.finditer(text):
            name, value = match["name"], str(match.lastgroup)
            # Only an option has its value after a mere gap. After any other word comes prose.
            is_prose = (match["gap"] and name[0] != "-") or text.startswith("pass: ", match.start())
            if not is_prose and self.note(name, match[value]):
                spans.append(match.span(value))
        for secret in list(self._known):
            spans += [match.span() for match in re.finditer(re.escape(secret), text)]
        return _with_masks(text, spans)

    def command(self, arguments: Sequence[str]) -> list[str]:
        """Return a command line, masked: ``--token X``, ``--token=X`` and ``hub.token=X``."""
        words, option = [], ""
        for argument in arguments:
            name, equals, value = argument.partition("=")
            if option and argument[:2] != "--" and self.note(option, argument):
                words.append(MASK)
                option = option if option.endswith("s") else ""  # --api-keys takes several.
                continue
            is_assigned = equals and re.fullmatch(r"[\w.+-]+", name) and self.note(name, value)
            words.append(f"{name}={MASK}" if is_assigned else argument)
            option = argument if argument.startswith("-") and not equals else ""
        return [self.text(argument) for argument in words]


def _with_masks(text: str, spans: Iterable[tuple[int, int]]) -> str:
    pieces, done = [], 0
    for start, end in sorted(spans):
        if start >= done:
            pieces += [text[done:start], MASK]
        done = max(done, end)
    return "".join(pieces) + text[done:]
