"""What a thread's messages become once the memory has erased or edited some of them. No I/O."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage

from conversational.graph.turn_messages import Keyed, has_id, is_summary
from conversational.memory.ledger import History, digest, id_in_thread
from conversational.messages import annotations_of, calls_of, to_message, wording
from conversational.recall import replay
from conversational.records import Record

# By a message's key, what takes its place. None removes it.
Revisions = dict[str, BaseMessage | None]

# How each result of the forget tool begins. An application may have a tool of the same name.
ERASED, NOTHING_ERASED = "Erased ", "Nothing was erased: "
NO_RESULT = "(This call was made. Its details have been erased.)"
# A search's result has this key in its artifact, with the session's id and the digest of each message that it quotes.
QUOTED = "conversational_quoted"


class Held:
    """What the memory has of a thread's sessions now."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.wordings = {(record.role, record.text) for record in records}
        self.by_key: dict[str, list[Record]] = {}
        for record in records:
            self.by_key.setdefault(id_in_thread(record), []).append(record)


def is_result_of_forgetting(message: BaseMessage) -> bool:
    is_ours = isinstance(message, ToolMessage) and message.name == "forget_memory"
    return is_ours and message.text.startswith((ERASED, NOTHING_ERASED))


def is_speech(message: BaseMessage) -> bool:
    return isinstance(message, HumanMessage | AIMessage) and not calls_of(message) and not _is_filler(message)


def turns_of(messages: Keyed) -> Iterator[Keyed]:
    """Without system messages. A summary stands alone, and a worker's answer under its name opens no turn."""
    turn: Keyed = {}
    for key, message in messages.items():
        if isinstance(message, SystemMessage):
            continue
        if turn and isinstance(message, HumanMessage):
            first, last = next(iter(turn.values())), next(reversed(turn.values()))
            is_asked = not isinstance(last, HumanMessage) and message.name in (None, first.name)
            if is_asked or is_summary(message) or is_summary(last):
                yield turn
                turn = {}
        turn[key] = message
    if turn:
        yield turn


def last_turn(messages: Keyed) -> Keyed:
    return next(reversed(list(turns_of(messages))), {})


def revise_turns(
    earlier: Keyed, erased: Collection[str], by_words: Collection[str], held: Callable[[], Held]
) -> Revisions:
    """Reduce each turn that an erasure has touched to its question and answer, as far as the memory has them.

    Its tool calls go too, since they may repeat it. `erased` are digests of keys. The keys in `by_words` name nothing
    in the memory, so those messages stay only if it has their words.
    """

    def is_gone(key: str, message: BaseMessage) -> bool:
        if key in by_words:
            return is_speech(message) and wording(message) not in held().wordings
        return digest(key) in erased or is_result_of_forgetting(message)

    revisions: Revisions = {}
    for turn in turns_of(earlier):
        if any(is_gone(key, message) for key, message in turn.items()):
            reduced = _reduced(turn, {key: _as_held(key, turn[key], erased, by_words, held()) for key in turn})
            revisions |= {key: reduced.get(key) for key in turn if reduced.get(key) is not turn[key]}
    return revisions


def _as_held(
    key: str, message: BaseMessage, erased: Collection[str], by_words: Collection[str], held: Held
) -> BaseMessage | None:
    is_said = not isinstance(message, ToolMessage) and not calls_of(message)
    if key in by_words:
        return message if is_said and wording(message) in held.wordings else None
    for record in reversed(held.by_key.get(key, [])):
        if is_said and (digest(key) not in erased or (record.role, record.text) == wording(message)):
            return message
    for record in reversed(held.by_key.get(key, [])):
        if digest(key) in erased and not annotations_of(record).edited:
            continue  # Another branch's message of the same id.
        if isinstance(message, HumanMessage):
            return HumanMessage(to_message(record).content, id=message.id, name=message.name)
        if record.role == "assistant" and record.text:
            return AIMessage(record.text, id=message.id, name=record.name)
    return None


def _reduced(turn: Keyed, kept: Mapping[str, BaseMessage | None]) -> Keyed:
    """A side that is gone leaves a filler, so that roles still alternate."""
    first, last = next(iter(turn)), next(reversed(turn))
    asked = [key for key in turn if isinstance(turn[key], HumanMessage)]
    reduced = {key: message for key in (*asked, last) if (message := kept[key])}
    if reduced and first in asked and reduced.keys().isdisjoint(asked):
        reduced[first] = _filler(turn[first])
    if reduced and last not in asked and last not in reduced:
        reduced[last] = _filler(turn[last])
    return reduced


def _filler(message: BaseMessage) -> BaseMessage:
    if _is_filler(message):
        return message
    if isinstance(message, HumanMessage):
        return HumanMessage(replay.NO_QUESTION, id=message.id)
    return AIMessage(replay.NO_REPLY, id=message.id)


def _is_filler(message: BaseMessage) -> bool:
    return message.content in (replay.NO_QUESTION, replay.NO_REPLY)


def revise_question(question: Keyed, erased: Collection[str], held: Held) -> Revisions:
    """For a running turn that has been erased or edited, which still needs something to answer."""
    return {key: _as_held(key, message, erased, (), held) or _filler(message) for key, message in question.items()}


def revise_work(work: Keyed) -> Revisions:
    """For such a turn: its calls that have ended keep their places, and lose their arguments and results."""
    ended = {message.tool_call_id for message in work.values() if isinstance(message, ToolMessage)}
    revisions: Revisions = {}
    for key, message in work.items():
        if isinstance(message, ToolMessage) and not is_result_of_forgetting(message):
            revisions[key] = message.model_copy(update={"content": NO_RESULT, "artifact": None})
        elif isinstance(message, AIMessage) and any(call["id"] in ended for call in message.tool_calls):
            calls = [{**call, "args": {}} if call["id"] in ended else call for call in message.tool_calls]
            revisions[key] = AIMessage("", tool_calls=calls, id=message.id, name=message.name)
    return revisions


def quoted_in(message: BaseMessage) -> list[tuple[str, str]] | None:
    """What a search's result quotes. None if it does not say, as an earlier release's does not."""
    artifact = getattr(message, "artifact", None)
    return artifact.get(QUOTED) if isinstance(artifact, dict) else None


def sessions_quoted(messages: Keyed) -> set[str]:
    return {session_id for message in messages.values() for session_id, _ in quoted_in(message) or ()}


def revise_searches(messages: Keyed, histories: Mapping[str, History]) -> Revisions:
    """Empty each result of `search_memory` that may quote what is erased. `histories` has the sessions it quotes."""
    revisions: Revisions = {}
    for key, message in messages.items():
        if (emptied := replay.without_quotations(message)) is not message:
            quoted = quoted_in(message)
            if quoted is None or any(item in histories[session_id].digests for session_id, item in quoted):
                revisions[key] = emptied
    return revisions


def with_chain_broken(earlier: Keyed, revisions: Revisions) -> Revisions:
    """OpenAI goes on from its own copy of the conversation for as long as a reply has a response id."""
    unchained: Revisions = {}
    for key, message in earlier.items() if revisions else ():
        if replay.chains_responses(message) and has_id(key):
            metadata = {name: value for name, value in message.response_metadata.items() if name != "id"}
            unchained[key] = message.model_copy(update={"response_metadata": metadata})
    return unchained | revisions


def revised(messages: Keyed, revisions: Revisions) -> Keyed:
    return {key: new for key, old in messages.items() if (new := revisions.get(key, old))}
