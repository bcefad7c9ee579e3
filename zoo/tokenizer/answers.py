"""Writes a conversation out for training, and finds the assistant's answers in it.

Each answer is taken from the rendering in which it is the last turn, which is how a model writes
it. Many templates then rewrite it, mostly to drop its reasoning. The text keeps the answer as it
was and goes on from its end, as trl's training variants of those templates do.
"""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from zoo.base.errors import ZooError
from zoo.tokenizer.chat_format import TurnFormat
from zoo.tokenizer.conversation import (
    END_THINK,
    REASONING_FIELDS,
    THINK,
    Message,
    Renderer,
    Span,
)
from zoo.tokenizer.markers import any_of

Answers = list[list[Span]]

_UNFINISHED_TAG = re.compile(r"[<\[][^<>\[\]\s]*\Z")
_OTHER_TEMPLATE = "Take that out of the data, or train with a template that writes it."


@dataclass(frozen=True)
class _Turn:
    """A conversation up to one of its answers."""

    text: str
    start: int  # Where the prompt for the answer ends.
    blocks: list[Span]  # What the template itself marks as this answer, if it marks any.

    @property
    def answer(self) -> str:
        return self.text[self.start :]


def find_answers(
    renderer: Renderer, messages: Sequence[Message], form: TurnFormat, ends: Sequence[str]
) -> tuple[str, list[Span]]:
    """The text, and the spans to train on: each answer whose weight is not 0, with its end."""
    messages = list(messages)
    closing = any_of({*ends, form.end, form.earlier_end})
    text, answers = _as_marked(renderer, messages) or _turn_by_turn(renderer, messages, form, ends)
    _check_nothing_is_lost(renderer, messages, text)
    is_open = is_trained(messages[-1]) and not messages[-1].get("tool_calls")
    if is_open and ends and not closing.search(text, answers[-1][0][0]):
        # The template ends a turn only by opening the next.
        text += form.end if form.end in ends else ends[0]
    following = any_of({*ends, form.end, form.earlier_end, *renderer.markers.ids})
    return text, [span for spans in answers for span in _with_end(closing, following, text, spans)]


def _as_marked(renderer: Renderer, messages: Sequence[Message]) -> tuple[str, Answers] | None:
    """By the template's own generation blocks, if they are all to be trained and nothing is cut."""
    answers = [each for each in messages if each["role"] == "assistant"]
    if "endgeneration" not in renderer.template or not all(map(is_trained, answers)):
        return None
    text, blocks = renderer.text_and_blocks(messages)
    is_whole = all(words in text for each in answers for words in _reasoning(each))
    others = {each["content"].strip() for each in messages if each["role"] != "assistant"}
    marks_others = not others.isdisjoint(text[start:end].strip() for start, end in blocks)
    return (text, [[each] for each in blocks]) if blocks and is_whole and not marks_others else None


def _turn_by_turn(
    renderer: Renderer, messages: list[Message], form: TurnFormat, ends: Collection[str]
) -> tuple[str, Answers]:
    trained = [n for n, each in enumerate(messages) if is_trained(each)]
    asked = next((n for n, each in enumerate(messages) if each["role"] == "user"), 0)
    # Nothing prompts a greeting, and some templates refuse a chat that ends with one.
    greetings = [number for number in trained if number < max(asked, 1)]
    ending, reach = any_of(ends), len(form.closing) + max(map(len, ends), default=0)
    text, answers, previous = "", Answers(), None
    for number in sorted({*trained[len(greetings) :], len(messages) - 1}):
        if number in trained and number not in greetings:
            turn = _answer_with_reasoning(renderer, messages, number)
            # What follows the end of a reply is the template's.
            end = ending.search(turn.text, max(turn.start, len(turn.text) - reach))
            spans = turn.blocks or [(turn.start, end.end() if end else len(turn.text))]
        else:
            turn, spans = _Turn(renderer.text(messages), 0, []), []
        if previous is None:
            answers += [[_greeting(renderer, messages[: number + 1], n, turn)] for n in greetings]
        if previous is None or turn.text.startswith(text[: answers[-1][-1][1]]):
            text = turn.text
        else:
            text, shift, agreed = _splice(renderer, messages[: number + 1], previous, text, turn)
            answers[-1] = [
                (first, min(last, agreed)) for first, last in answers[-1] if first < agreed
            ]
            spans = [(first + shift, last + shift) for first, last in spans]
        answers += [spans] if spans else []
        previous = number
    return text, answers


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def _reasoning(message: Message) -> tuple[str, str]:
    """That in a field of its own, and that in the content."""
    inline, closed, _ = (message.get("content") or "").partition(END_THINK)
    inline = inline.rpartition(THINK)[2] if closed else ""
    return (message.get("reasoning_content") or "").strip(), inline.strip()


def _answer_with_reasoning(renderer: Renderer, messages: list[Message], number: int) -> _Turn:
    """Where the template would drop the reasoning, that goes into the content between think tags,
    which the template is not shown. The message is replaced by the one that was written."""
    message = messages[number]
    turn, content = _answer(renderer, messages[: number + 1]), message.get("content") or ""
    field, inline = _reasoning(message)
    if field in turn.answer and inline in turn.answer:
        return turn
    if field not in turn.answer:
        content = f"{THINK}\n{field}\n{END_THINK}\n\n{content}"
    elif THINK not in content:  # It was written after a prompt that opened the tag.
        content = f"{THINK}\n{content}"
    rest = {key: value for key, value in message.items() if key not in REASONING_FIELDS}
    messages[number] = rest | {"content": content.replace(END_THINK, renderer.veiled_end_think)}
    turn = _answer(renderer, messages[: number + 1])
    is_whole = field in turn.answer and inline in turn.answer
    if not is_whole or turn.answer.count(END_THINK) > content.count(END_THINK):
        raise ZooError(
            "the chat template leaves out an answer's reasoning (reasoning_content, or its "
            f"{THINK} part). It may need chat_template_kwargs such as enable_thinking. "
            + _OTHER_TEMPLATE
        )
    return turn


def _answer(renderer: Renderer, messages: Sequence[Message]) -> _Turn:
    """The last message begins where the text stops agreeing with the prompt for it."""
    prompt = renderer.text(messages[:-1], prompt=True)
    text, blocks = renderer.text_and_blocks(messages)
    start = len(prompt)
    if not text.startswith(prompt):
        before = len(messages) - 2
        in_prompt = renderer.end_of(messages[:-1], before, prompt=True)
        if in_prompt is not None and _agreed(prompt, text) < (asked := len(prompt) - in_prompt):
            # Mistral writes the system message only into a prompt. The prompt is what counts.
            rest = renderer.end_of(messages, before) or 0
            shift = asked - (len(text) - rest)
            blocks = [(first + shift, last + shift) for first, last in blocks]
            text = prompt[:asked] + text[len(text) - rest :]
        start = _agreed(prompt, text)
    return _Turn(text, start, [block for block in blocks if block[1] > start])


def _agreed(first: str, second: str) -> int:
    """The length of what both begin with, short of any tag that only begins alike."""
    length = len(os.path.commonprefix([first, second]))  # noqa: RUF071 (not paths)
    if length == len(first):
        return length
    tag = _UNFINISHED_TAG.search(first, max(length - 100, 0), length)
    return tag.start() if tag else length


def _greeting(renderer: Renderer, messages: Sequence[Message], number: int, turn: _Turn) -> Span:
    start, end = renderer.start_of(messages, number), renderer.end_of(messages, number)
    if messages[number].get("tool_calls") or any(_reasoning(messages[number])):
        raise ZooError("an answer with reasoning or tool calls needs a user's turn before it.")
    if start is None or end is None:
        raise ZooError(
            "the chat template has no place for an assistant's turn before the user's first. "
            + _OTHER_TEMPLATE
        )
    return len(turn.text) - start, len(turn.text) - end


def _splice(
    renderer: Renderer, messages: Sequence[Message], previous: int, text: str, turn: _Turn
) -> tuple[str, int, int]:
    """`text` up to the last words of its answer, and from there on the turn's text. Also how far
    that moves the turn's text, and up to where the result is still `text`."""
    cut = renderer.end_of(messages[: previous + 1], previous)
    rest = renderer.end_of(messages, previous)
    if cut is None or rest is None:
        raise ZooError(
            "the chat template leaves earlier answers out as a conversation grows. Give each "
            "answer a row of its own, as prompt and completion."
        )
    kept, added = len(text) - cut, turn.text[len(turn.text) - rest :]
    return text[:kept] + added, kept + rest - len(turn.text), kept + _agreed(text[kept:], added)


def _with_end(
    closing: re.Pattern[str], following: re.Pattern[str], text: str, spans: list[Span]
) -> list[Span]:
    """An answer that is trained without its end would teach a model never to stop."""
    if not spans or closing.search(text, *spans[-1]):
        return spans
    start, end = spans[-1]
    last = text[start:end].rstrip()
    if any(found.end() == len(last) for found in following.finditer(last)):
        following = closing  # It ends with some marker, so the next may well open a turn.
    found = following.search(text, end)
    is_next = found and not text[end : found.start()].strip()
    return [*spans[:-1], (start, found.end() if found and is_next else end)]


def _check_nothing_is_lost(renderer: Renderer, messages: Sequence[Message], text: str) -> None:
    """Words that are not in the text may only have been escaped, so a tag tells for certain."""
    for number, message in enumerate(messages):
        if message.get("tool_calls") and is_trained(message):
            _check_calls(renderer, messages[: number + 1])
        words = (message.get("content") or "").replace(renderer.veiled_end_think, END_THINK)
        if words.rpartition(END_THINK)[2].strip() in text:
            continue
        tagged = {**message, "content": message["content"] + renderer.tag}
        later = messages[number + 1 :] if not is_trained(message) else []
        if renderer.tag not in renderer.text([*messages[:number], tagged, *later]):
            beside = " beside tool_calls" if message.get("tool_calls") else ""
            raise ZooError(
                f"the chat template leaves out the content of the {message['role']}'s "
                f"message{beside}. {_OTHER_TEMPLATE}"
            )


def _check_calls(renderer: Renderer, messages: Sequence[Message]) -> None:
    """Some templates write only a turn's first call, or none if it has content too."""
    names = [f"{renderer.tag}{number}_" for number in range(len(messages[-1]["tool_calls"]))]
    calls = [
        {**call, "function": {**call.get("function", call), "name": name}}
        for call, name in zip(messages[-1]["tool_calls"], names, strict=True)
    ]
    text = renderer.text([*messages[:-1], {**messages[-1], "tool_calls": calls}])
    if not all(name in text for name in names):
        raise ZooError(
            "the chat template leaves out some of an answer's tool_calls. Give each call a turn "
            "of its own, with no content or reasoning, or train with another template."
        )
