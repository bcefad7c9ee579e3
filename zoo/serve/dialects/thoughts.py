"""The marks between which a model reasons before it answers."""

from dataclasses import dataclass, replace

from zoo.tokenizer.conversation import END_THINK, THINK


@dataclass(frozen=True)
class ThoughtForm:
    opening: str
    closing: str
    # A model with channels writes each part of a reply as a message with a header.
    resuming: str = ""  # what begins each message but the first
    answering: tuple[str, ...] = ()  # the headers of an answer, the usual one first

    @property
    def headers(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.resuming, *self.answering)))


TAGS = ThoughtForm(THINK, END_THINK)
_FORMS = (
    ThoughtForm(  # gpt-oss
        "<|channel|>analysis<|message|>",
        "<|end|>",
        "<|start|>assistant",
        (
            "<|channel|>final<|message|>",
            "<|channel|>commentary<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
        ),
    ),
    ThoughtForm(  # Muse
        " to=self<|message|>",
        "<|eom|>",
        "<|start|>assistant",
        (" to=user<|message|>", " to=commentary<|message|>"),
    ),
    ThoughtForm(  # Inkling
        "<|content_thinking|>", "<|end_message|>", "<|message_model|>", ("<|content_text|>",)
    ),
    ThoughtForm("<|channel>thought", "<channel|>"),  # Gemma 4
    ThoughtForm("[THINK]", "[/THINK]"),  # Mistral
    TAGS,
)


@dataclass(frozen=True)
class Thinking:
    """Where a prompt leaves the model."""

    form: ThoughtForm
    is_open: bool = False  # The reply begins inside a thought.
    may_open: bool = True
    is_expected: bool = False  # Whether the template knows of the form.

    def if_expected(self) -> "Thinking":
        """Under a grammar, only a model that is known to reason is given the room."""
        return replace(self, may_open=self.may_open and self.is_expected)


def thought_form(template: str) -> ThoughtForm:
    """Training writes think tags where a template has no place for reasoning."""
    return next((each for each in _FORMS if _knows(template, each)), TAGS)


def thinking_after(template: str, ending: str, continued: str | None = None) -> Thinking:
    """`ending` is the prompt's last text, and `continued` the message that it leaves open."""
    form = thought_form(template)
    if continued is not None:
        return Thinking(form, continued.rfind(form.opening) > continued.rfind(form.closing), False)
    is_open, is_closed = (ending.rstrip().endswith(x) for x in (form.opening, form.closing))
    return Thinking(form, is_open, not (is_open or is_closed), _knows(template, form))


def _knows(template: str, form: ThoughtForm) -> bool:
    return form.opening.strip() in template or (not form.resuming and form.closing in template)
