"""Tell what a user wrote from what they pasted: code, logs, letters and drafts."""

from __future__ import annotations

import re

_FENCED = re.compile(r'```.*?(?:```|\Z)|""".*?"""|^-{3,}[^\n]*\n.*?^-{3,}|"[^"]{100,}"|“[^”]{100,}”', re.S | re.M)
_CODE_OR_QUOTE = re.compile(
    r"^(?: {4}|\t| *(?:>|\$ |#|//|def \w+\(|class \w+[:(]|import \w|from [\w.]+ import|Traceback|File \")"
    r"| *(?:SELECT|INSERT|UPDATE|CREATE) | *\[?(?:\d{4}-\d\d-\d\d[ T])?\d\d:\d\d[ :]| *[\w.\[\]]+ [+-]?= "
    r"| *[\w.]+(?:Error|Exception):| *[\w.]+\(.*\) *$|.*[;{}] *$).*",
    re.M,
)
_DOCUMENT = (
    r"(?:e-?mail|letter|message|note|text|post|review|article|paragraph|passage|story|chapter|scene|draft|essay|poem|"
    r"transcript|listing|bio|wrote|writes|sent|says|said|reads|pasted?|forwarded|translate|proofread|summari[sz]e|"
    r"rewrite|rephrase)"
)
# Where a paste begins: behind words that announce it, or at a letter's first line.
_START = re.compile(
    r"(?P<colon>: *\n)"
    rf"|\b(?:this|these|following|below)\b[^\n.]{{0,30}}\b{_DOCUMENT}s?\b[^\n.]{{0,60}}[.?] *\n"
    rf"|\b{_DOCUMENT}\b[^\n:.]{{0,60}}:(?= [\"“'](?P<quoted>)| ?(?:dear|hi|hello)\b)"
    r"|\A(?:translate|proofread|summari[sz]e|rewrite|rephrase)\b[^\n:]{0,60}:"
    r"|\n(?=dear [^\n]{1,40}[,:])|^(?=(?:from|subject): )",
    re.I | re.M,
)
# A colon after these words, or before a list, opens the writer's own details.
_OWN_DETAILS = re.compile(
    r"\b(?:about (?:me|myself|us)|remember|background|context|my (?:situation|details|preferences|rules|setup))\b", re.I
)
_LIST_ITEM = re.compile(r"\s*(?:[-*•]|\d+[.)]) ")
_SALUTATION = re.compile(r"\s*(?:(?:dear|hi|hello|hey)\b[^\n]{0,40}[,:]|(?:from|subject): )", re.I)
_SIGN_OFF = re.compile(
    r"(?:^|[.!] )(?:[a-z ]{0,12}regards|sincerely|best|yours|love|cheers|thanks)\b[^\n]{0,14},", re.I | re.M
)
_TO_THE_ASSISTANT = re.compile(
    r"\?\s*\Z|\b(?:(?:can|could|would) you|help me|reply|respond|anyway|for context|by the way|btw)\b", re.I
)
_PARAGRAPH_BREAK = re.compile(r"\n[ \t\r]*\n\s*")


def without_pastes(text: str) -> str:
    """The text at the same length, with line breaks in the place of all that is not its writer's own."""
    text = _FENCED.sub(_blank, text.replace("\r", "\n") if "\r\n" not in text else text.replace("\r\n", " \n"))
    for announced in _START.finditer(text):
        if _opens_a_paste(text, announced):
            start, end = announced.end(), _end_of_paste(text, announced)
            text = text[:start] + "\n" * (end - start) + text[end:]
            break
    return _CODE_OR_QUOTE.sub(_blank, text)


def _blank(found: re.Match[str]) -> str:
    return "\n" * len(found[0])


def _opens_a_paste(text: str, announced: re.Match[str]) -> bool:
    start = announced.end()
    if text[start : start + 12].isspace():  # It was set off by quotes or a fence, and is blank by now.
        return False
    if announced["colon"]:
        return not _OWN_DETAILS.search(text, max(0, start - 80), start) and not _LIST_ITEM.match(text, start)
    return True


def _end_of_paste(text: str, announced: re.Match[str]) -> int:
    """The end of the text, unless its writer comes back with a last paragraph of their own."""
    if announced["quoted"] is not None and (closing := re.compile(r"[\"”'](?!\w)").search(text, announced.end() + 2)):
        return closing.end()
    start = len(text) - len(text[announced.end() :].lstrip())
    breaks = list(_PARAGRAPH_BREAK.finditer(text, start, len(text.rstrip())))
    if not breaks:
        return len(text)
    pasted, last = text[start : breaks[-1].start()], text[breaks[-1].end() :]
    if _SIGN_OFF.search(last):
        return len(text)
    is_complete = bool(_SIGN_OFF.search(pasted)) or (len(breaks) == 1 and not _SALUTATION.fullmatch(pasted))
    return breaks[-1].start() if is_complete or _TO_THE_ASSISTANT.search(last) else len(text)
