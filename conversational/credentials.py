"""Find passwords, keys, PINs and card numbers in a text. docs/secrets.md says what is missed.

A credential is known by its shape, as a vendor's key is, or else it is a likely value near a word such as "password".
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

MASK = "[secret]"
PASSWORD, KEY, PIN, CARD = "password", "key", "pin", "card"

# The words that announce each kind. Those of the second group have other meanings too, and need a likelier value.
_LABELS = {
    PASSWORD: (
        r"pass? ?[wor]{2,3}ds?|passwd|pass ?phrase|passcode|(?:store|key)pass|p/?wd?|口令|psk"
        r"|passwort|kennwort|mot de passe|mdp|contrase[ñn]a"
        r"|senha|palavra-passe|wachtwoord|hasło|şifre\w{0,3}|парол[ья]\w?|パスワード|密[码碼]|비밀번호|كلمة المرور",
        r"pass|パス|log ?ins?|logon|(?:log|sign)(?:s|ged|ed)? in|creds|credentials|wi-?fi|wlan|clave|zugangsdaten",
    ),
    KEY: (
        r"(?:api|access|secret|private|licen[cs]e|signing|encryption|account|master)[ _-]?keys?|secrets?|tokens?"
        r"|bearer|authorization|(?:recovery|seed) (?:phrase|words|codes?|key)|backup codes?|mnemonic"
        r"|jeton|токен\w?|トークン|[密秘][钥鍵]|令牌",
        r"keys?|auth|cookie|session_?id|sig|schlüssel|clé|chave|ключ|キー",
    ),
    PIN: (r"pin(?: ?code| number)?|puk|geheimzahl|пин(?:-код)?|暗証番号", r"otp|one-time code|2fa code"),
    CARD: (
        r"cv[vc]2?|security code|prüf(?:ziffer|nummer)|digits on the back"
        r"|cryptogramme|código de segur\w+|安全码|セキュリティコード",
        r"card|visa|mastercard|amex|(?:kredit)?karte|carte|tarjeta|cartão|карт[аыуе]|カード|卡",
    ),
}
_NOT_SECRET = ("public ", "cache ", "host ", "design ", "primary ", "idempotency_", "page_", "next_")
_VALUE = r"[^\s\"'`“”„«»「」\u3000-\u9fff\uac00-\ud7af\uff00-\uffef]"
_WORD = re.compile(f"{_VALUE}+")
_HALF_OF_A_PAIR = re.compile(f"(?:(?![=:,(]){_VALUE})+")
_IS = "is|was|to|ist|lautet|est|es|é|è|は|是|为"
_ASSIGNED = re.compile(
    rf"""(?:_[A-Z0-9]{{1,12}}\b)?+(?:\\?["'`*]{{1,2}})?+
    (?:[ ](?:for|to|on|of|f[üu]r|d[aeou]l?|para|от|для)[ ][\w' -]{{1,40}}?(?=:|[ ](?:{_IS})[ ]))?
    [ \t]{{0,8}}(?P<link>=>|[:=：]|>(?=\w)|[-–](?=[ ])|(?:{_IS})(?![a-z])(?:[ ]now)?:?)?
    [ \t]{{0,8}}(?:(?:Bearer|Basic|Token)[ ])?
    (?:\\?["'`“„«「](?P<quoted>\w[^"'`”“»」\n\\]{{3,200}})\\?["'`”“»」]|(?P<bare>{_VALUE}{{3,4000}}))""",
    re.VERBOSE,
)
# These are no credentials, unless they are plainly assigned as one.
_NAMES = (
    r"(?:[0-9a-f]{4,12}-){4}[0-9a-f]{12}|[0-9a-f]{7,12}|[0-9a-f]{40}",  # A UUID, or a commit.
    r"#?[A-Z]{0,6}[-#]?\d[\dA-Z]?[\d/.:-]*[A-Z]?|[v$£€]?\d[\d.,:%-]*[a-zA-Z/-]*",  # A reference, or a quantity.
    r".*(?:://|\.[a-z]{2,5}\b).*|[~./].*|.*(?:\w[(\[]|=[^=]|[<>:].*[<>:]).*",  # An address, a file, or code.
    r"(?i:.*(?:sha|aes|rsa|base|utf|oauth|argon|pbkdf|ed255|md|wpa|python)-?\d{1,4})",  # An algorithm.
)
_NAME = re.compile("|".join(_NAMES))
_PLACEHOLDER = re.compile(
    r"[$<{\[(%].*|[*x•.#_-]+|[A-Z_]+|.*(?:\w[(\[]|\.\.\.).*|[A-Za-z_]+(?:\.[A-Za-z_]+)+|(?i:your.*|.*(?:password|_token|_key|_here))"
)
# What is said about a password more often than it is one.
_REMARK = re.compile(
    r"\w+(?:ed|ing|ly)|wrong|weak|strong|short|long|(?:in)?correct|(?:in)?valid|(?:in)?secure|safe|fine|empty|blank"
    r"|case-sensitive|missing|lost|gone|reset|same|different|optional|mandatory|private|secret|string|true|false|none|null|good|what"
    r"|right|there|here|that|this|unknown|stolen|hidden|broken|falsch|abgelaufen|incorrecta?|bool|bytes|text|unique",
)
_SHAPES = (
    (KEY, r"-----BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY[A-Z ]{0,8}-----(?P<value>(?:[^-]|-(?!----)){1,16000})"),
    (KEY, r"(?<![\w-])(?P<value>eyJ[\w-]{6,}+\.[\w-]{6,}+\.[\w-]*)"),
    # A vendor's prefix, whatever follows it.
    (
        KEY,
        r"(?<![\w-])(?P<value>(?:[a-z]{2,8}[_-](?:live|prod|sk|pat)|[sr]k|gh[pousr]|glpat|xox[a-z]|whsec|hf|shp[a-z]{2}|npm"
        r"|gsk|xai)[_-](?=[\w-]{0,80}\d)(?=[\w-]{0,80}[A-Za-z\d]{8})[\w-]{10,})",
    ),
    (PASSWORD, r"@[\w-]{1,60}(?:\.[a-z]{2,12}){1,3}:(?P<value>(?=\S{0,40}\d)[A-Za-z][\w!#$%&*@^+-]{5,})(?!\S*/)"),
    (KEY, r"/(?:web)?hook\w{0,2}/(?P<value>[\w/-]{20,})"),
    (PASSWORD, r"://[^\s:/@]{0,200}:(?P<value>[^\s/]{3,200})@(?=\w)"),
    (
        PASSWORD,
        r"(?:\s(?:-u|--user) ['\"]?[\w.@-]{1,80}:"
        r"|\b(?:mysql\w*|sshpass) [^\n]{0,120}?-p ?['\"]?)(?P<value>[^\s'\"]{5,})",
    ),
    # Letters of both cases, a digit and a sign, which hardly any other word has.
    (
        PASSWORD,
        r"(?<![^\s\"'`(:=])(?=[\w!#$%&*@^+-]{8,40}[\s\"'`).,;]*?(?:\s|$|[\"'`]))(?=\S{0,40}?[a-z]{2})"
        r"(?=\S{0,40}?[A-Z])(?=\S{0,40}?\d)"
        r"(?P<value>[A-Za-z\d][\w-]*+(?:[!#$%&*@^]++\w[\w!#$%&*@^+-]*|(?<=[a-z]\d\d)[!#$]))",
    ),
)
_CARD_NUMBER = re.compile(
    r"(?<![\w.-])(?<!\d )[2-6]\d{3}(?:\d{9,15}|([ -])\d{4,6}\1\d{4,5}(?:\1\d{3,4})?)(?![\w-]|[ .]\d{4})", re.ASCII
)
_NAMES_A_NUMBER = re.compile(
    r"\b(?:order|tracking|parcel|invoice|serial|imei|ticket|ref|reference|commit|fingerprint|iban)"
    r"\W{0,3}(?:number|no|id)?\W{0,3}(?:is )?$",
    re.I,
)
_DIGITS = re.compile(r"(?<![\w.,:/£$€#-])\d{3,8}(?![\w%]|[.,:/-]\d)", re.ASCII)
_WORD_LIST = re.compile(r"\b(?:[a-z]{3,8},? ){11,23}[a-z]{3,8}\b")
_PASSPHRASE = re.compile(
    r"(?: is|:| ?=) (?!(?:too|not|very|still|now|an?|the|in|on|also|\w+ed|\w+ing) )"
    r"((?:[\w-]+ ){1,9}[\w-]+)(?=[.,;!\n]|$)"
)
_END_OF_THOUGHT = re.compile(r"\n\n|[{}]|\", *\"")
# How far from its label a value is looked for, in characters.
_AFTER, _BEFORE, _PIN_AFTER, _CODE_AFTER = 90, 50, 48, 26
_INNER_SIGN = re.compile(r"\w[!#$%&*@^]\w|[a-z]_[A-Z]")
_NAMED_AFTERWARDS = re.compile(r"""(?:["“]([^"”\n]{4,80})["”]|\b(\w{8,})) as (?:the|my|our) $""")
_LAST_SENTENCE = re.compile(r"[^.!?。\n]+.?$")
_ANSWER_CHARS = 300
_EDGES = ".,;:?()[]{}<>*\\"


class Secret(NamedTuple):
    """Where a credential stands in a text."""

    start: int
    end: int
    kind: str


class Label(NamedTuple):
    """A word that may announce a credential. One that is not `is_sure` has other meanings too."""

    start: int
    end: int
    kind: str
    is_sure: bool


def find_secrets(text: str) -> list[Secret]:
    """In order, and none overlapping."""
    found: list[Secret] = []
    for reading in {text, _unescaped(text)}:
        labels = labels_in(reading)
        found += [*_by_shape(reading), *_card_numbers(reading, labels)]
        for label in labels:
            found += _by_label(reading, label)
    return _joined(secret for secret in found if MASK[1:-1] not in text[secret.start : secret.end].split("["))


def mask(text: str) -> str:
    return masked(text, find_secrets(text))


def masked(text: str, secrets: Iterable[Secret], start: int = 0, end: int | None = None) -> str:
    """The text from `start` to `end`, with `MASK` for whatever these secrets cover of it."""
    parts, end = [], len(text) if end is None else end
    for secret in _joined(secrets):
        if secret.end > start and secret.start < end:
            parts += [text[start : max(start, secret.start)], MASK]
            start = secret.end
    return "".join([*parts, text[start:end]])


def labels_in(text: str) -> list[Label]:
    labels, lowered = [], text.replace("İ", "I").lower()  # That letter alone has a longer lower case.
    any_label, by_kind = _label_patterns()
    for found in any_label.finditer(lowered):
        start, end = found.span()
        # It may end a compound such as `dbPassword` or "Routerpasswort", if it is too long to do so by chance.
        opens_word = not text[start - 1 : start].isalpha() or not found[0].isascii() or len(found[0]) > 7
        if (opens_word or (text[start].isupper() and text[start - 1].islower())) and not (
            lowered.endswith(_NOT_SECRET, 0, start)
            or lowered.startswith("_id", end)
            or lowered.startswith(MASK, max(0, start - 1))
        ):
            kind, is_sure = next(key for key, pattern in by_kind.items() if pattern.fullmatch(found[0]))
            labels.append(Label(start, end, kind, is_sure))
    return labels


def kind_asked_for(reply: str) -> str:
    """The kind of credential that the end of a reply asks for, or ""."""
    last = _LAST_SENTENCE.search(reply.rstrip()[-200:])
    if not last or not (last[0].endswith(("?", "？", ":")) or "please" in last[0].lower()):
        return ""
    return next((label.kind for label in labels_in(last[0]) if label.is_sure), "")


def answers_in(text: str, kind: str) -> list[Secret]:
    """The credentials in the answer to a question for one, which need no label."""
    if not kind or len(text) > _ANSWER_CHARS:
        return []
    return [
        Secret(start, end, kind)
        for start, end in _words_in(_WORD, text, 0, len(text))
        if _is_likely(text[start:end], kind)
    ]


def echoes_in(
    text: str, is_known: Callable[[str], bool], start: int = 0, end: int | None = None, *, shortest: int = 6
) -> list[Secret]:
    """The words that are credentials known from elsewhere. One that could be a plain word or a small number is not."""
    piece = _unescaped(text[start:end])
    words = ((first, piece[first:last]) for first, last in _words_in(_HALF_OF_A_PAIR, piece, 0, len(piece)))
    return [
        Secret(start + first, start + first + len(word), "")
        for first, word in words
        if len(word) >= shortest and not (word.isalpha() and word[1:].islower()) and is_known(word)
    ]


def _unescaped(text: str) -> str:
    """With JSON's line breaks and tabs as space, so that they part words. Every character keeps its place."""
    return text.replace("\\n", " \n").replace("\\r", "  ").replace("\\t", "  ")


def _words_in(pattern: re.Pattern[str], text: str, start: int, end: int) -> Iterator[tuple[int, int]]:
    """The span of each run of characters that could be a credential, without the punctuation around it."""
    for found in pattern.finditer(text, start, end):
        if word := found[0].strip(_EDGES):
            first = found.start() + found[0].index(word)
            yield first, first + len(word)


def _is_likely(word: str, kind: str, *, is_sure: bool = True) -> bool:
    """Whether a word that stands near a label, or answers a question for one, is likely to be that credential."""
    if kind in (PIN, CARD):
        return word.isdecimal() and 3 <= len(word) <= 8
    has_digit, has_sign = any(map(str.isdigit, word)), kind == PASSWORD and _INNER_SIGN.search(word)
    if not (has_digit or has_sign) or sum(map(str.isalpha, word)) < 3 or len(word) > 4000 or _NAME.fullmatch(word):
        return False
    return len(word) >= {PASSWORD: (8, 6), KEY: (16, 10)}[kind][is_sure]


@functools.cache
def _label_patterns() -> tuple[re.Pattern[str], dict[tuple[str, bool], re.Pattern[str]]]:
    """One for any label; and one for each kind, and whether it is sure."""
    words = {(kind, is_sure): groups[not is_sure] for is_sure in (True, False) for kind, groups in _LABELS.items()}
    return re.compile(f"(?:{'|'.join(words.values())})(?![a-zа-я])"), {key: re.compile(w) for key, w in words.items()}


@functools.cache
def _shapes() -> list[tuple[str, re.Pattern[str]]]:
    """With LangSmith's rules for vendors' keys. Its others are left out, as their time can be quadratic."""
    from langsmith.anonymizer import DEFAULT_SECRET_RULES

    vendors = [rule["pattern"] for rule in DEFAULT_SECRET_RULES]
    vendors = [pattern for pattern in vendors if not pattern.groups and not pattern.pattern.startswith(("eyJ", "-"))]
    return [(kind, re.compile(pattern)) for kind, pattern in _SHAPES] + [(KEY, pattern) for pattern in vendors]


def _by_shape(text: str) -> Iterator[Secret]:
    for kind, pattern in _shapes():
        for found in pattern.finditer(text):
            if not pattern.groups and not text[found.start() - 1 : found.start()].isalnum():
                yield Secret(*found.span(), kind)
            elif pattern.groups and not _PLACEHOLDER.fullmatch(found["value"][:200]):
                yield Secret(*found.span("value"), kind)


def _card_numbers(text: str, labels: list[Label]) -> Iterator[Secret]:
    """One with a wrong check digit counts beside a word such as "card", and none beside one such as "order"."""
    cards = {label.end // _AFTER for label in labels if label.kind == CARD}
    for found in _CARD_NUMBER.finditer(text):
        digits = [int(digit) for digit in reversed(found[0]) if digit.isdigit()]
        total = sum(digits[::2]) + sum(sum(divmod(2 * digit, 10)) for digit in digits[1::2])
        is_labelled = not cards.isdisjoint(range(found.start() // _AFTER - 1, found.end() // _AFTER + 1))
        is_card = (is_labelled and len(digits) in (15, 16)) or (total % 10 == 0 and (is_labelled or len(digits) > 14))
        if is_card and len(digits) > 12 and not _names_a_number(text, found.start()):
            yield Secret(*found.span(), CARD)


def _by_label(text: str, label: Label) -> Iterator[Secret]:
    stop = _END_OF_THOUGHT.search(text, label.end, label.end + _AFTER)
    reach = stop.start() if stop else label.end + _AFTER
    if label.kind in (PIN, CARD):
        if label.is_sure or label.kind == PIN:
            yield from _digits_near(text, label, reach)
        return
    is_password = label.is_sure and label.kind == PASSWORD
    if is_password and (before := _NAMED_AFTERWARDS.search(text, max(0, label.start - 100), label.start)):
        yield Secret(*before.span(before.lastindex or 0), PASSWORD)
    if assigned := _assigned(text, label):
        yield assigned
    if text[label.start : label.end].lower().endswith("phrase") and (phrase := _PASSPHRASE.match(text, label.end)):
        yield Secret(*phrase.span(1), label.kind)
    is_a_list = re.search("phrase| words|mnemonic", text[label.start : label.end])
    if is_a_list and (words := _WORD_LIST.search(text, label.end, label.end + 250)):
        yield Secret(*words.span(), label.kind)
    first = max(0, label.start - _BEFORE) if is_password else label.end
    for start, end in _words_in(_WORD, text, first, reach + 300):
        is_whole = start < reach and (start > first or not start) and (end <= label.start or start >= label.end)
        if (
            is_whole
            and _is_likely(text[start:end], label.kind, is_sure=label.is_sure)
            and not _names_a_number(text, start)
        ):
            yield Secret(start, end, label.kind)


def _digits_near(text: str, label: Label, reach: int) -> Iterator[Secret]:
    """A PIN has four digits or more, and a card's code three or four. A year counts only straight after the label."""
    first, last = (
        (label.start - 14, label.end + _PIN_AFTER) if label.kind == PIN else (label.end, label.end + _CODE_AFTER)
    )
    for digits in _DIGITS.finditer(text, max(0, first), last + 10):
        is_year = re.fullmatch(r"(?:19|20)\d\d", digits[0]) and not 0 <= digits.start() - label.end <= 8
        fits = len(digits[0]) > 3 if label.kind == PIN else len(digits[0]) < 5
        if fits and not is_year and digits.start() < min(reach, last) and not _names_a_number(text, digits.start()):
            yield Secret(*digits.span(), label.kind)


def _names_a_number(text: str, position: int) -> bool:
    """Whether what stands there follows a word such as "order"."""
    return _NAMES_A_NUMBER.search(text, max(0, position - 24), position) is not None


def _assigned(text: str, label: Label) -> Secret | None:
    """The value straight after a label. It need not look like a credential, if the label is sure and sets it."""
    if not (found := _ASSIGNED.match(text, label.end)):
        return None
    start, end = found.span("quoted" if found["quoted"] else "bare")
    value = text[start:end]
    if found["bare"]:
        value = re.split(r"&\w+=|;|</|\\n", value)[0].rstrip(_EDGES)
    if _PLACEHOLDER.fullmatch(value[:200]) or len(value) < 4:
        return None
    if value.startswith(("/", "http")) or text.startswith(("(", "["), start + len(value)):
        return None
    is_set = bool(found["link"] or found["quoted"])
    if label.is_sure and label.kind == PASSWORD and is_set:
        ends_clause = re.match(
            r"[\"']?[.,;!]?(?:[ \t]*(?:\n|$))|[.,;)]| (?:and|for|if)\b", text[start + len(value) :][:8]
        )
        is_word = value.replace("-", "", 1).isalpha() and value[1:].islower()
        is_in_code = is_word and "=" in found[0] and not found["quoted"] and text[label.start].islower()
        is_remark = (
            is_in_code
            or not (ends_clause or found["quoted"])
            or found["link"] == "to"
            or _REMARK.fullmatch(value.lower())
        )
        is_secret = not (is_word and is_remark)
        is_secret = is_secret and (
            bool(found["quoted"]) or not re.fullmatch(r"[a-z]+(?:[_/][a-z]+)+|\d+-\d+|.*://.*", value)
        )
    elif label.is_sure and is_set:
        is_secret = len(value) >= 8 and " " not in value and bool(re.search(r"\d|[a-z][A-Z].*[A-Z]|(?:-.*){2}", value))
    else:
        is_secret = _is_likely(value, label.kind, is_sure=label.is_sure or bool(found["link"]))
        is_secret = is_secret or (label.is_sure and value.replace("-", "").isdecimal() and len(value) > 5)
    return Secret(start, start + len(value), label.kind) if is_secret else None


def _joined(secrets: Iterable[Secret]) -> list[Secret]:
    joined: list[Secret] = []
    for secret in sorted(secrets):
        if joined and secret.start < joined[-1].end:
            joined[-1] = joined[-1]._replace(end=max(joined[-1].end, secret.end))
        else:
            joined.append(secret)
    return joined
