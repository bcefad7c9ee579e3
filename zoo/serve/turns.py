"""What a chat and a response share: the assistant's turn, and the readers of its replies."""

from dataclasses import replace

from zoo.serve.constraints import Budget
from zoo.serve.dialects.calls import AWAITING, call_form
from zoo.serve.dialects.dialect import Dialect
from zoo.serve.dialects.reader import Piece, Reader
from zoo.serve.dialects.thoughts import Thinking, thinking_after
from zoo.serve.fields import Fields
from zoo.serve.formats import Format, compile_format, is_enforced
from zoo.serve.job import Job
from zoo.serve.options import fit_context, read_limit, truncated
from zoo.serve.prompts import Conversation, read_prompt
from zoo.serve.reply import Delta
from zoo.tokenizer import Tokenizer

_BUDGETS = (
    *("thinking_token_budget", "thinking_budget_tokens"),
    *("reasoning_budget", "reasoning_budget_tokens"),
)
_ENDING = 64  # tokens of a prompt, which hold any mark that opens a thought


class Turn:
    def __init__(
        self,
        job: Job,
        body: Fields,
        chat: Conversation,
        form: Format | None,
        alternatives: int | None,
    ) -> None:
        """Adds the job's replies."""
        served, tokenizer, tools = job.served, job.served.tokenizer, chat.tools
        prompt = read_prompt(body, chat, tokenizer, served.context)
        is_continued = body.get("continue_final_message", bool, False)
        thinking = thinking_after(
            tokenizer.template_for(tools.functions),
            tokenizer.decode(prompt[-_ENDING:]),
            chat.messages[-1]["content"] if is_continued else None,
        )
        thinking = thinking.if_expected() if is_enforced(form, tools) else thinking
        calls = call_form(tokenizer) if tools.functions else None
        dialect = Dialect.of(tokenizer, thinking, tools, calls)
        options, added = job.options, tokenizer.added_tokens if calls else {}
        stops = () if tools.required else options.stops  # They could only cut the call.
        job.options = replace(
            options,
            stops=stops + tokenizer.stop_texts,
            stop_tokens=options.stop_tokens | {added[each] for each in AWAITING if each in added},
            shown={**options.shown, **dialect.shown},
        )
        job.limits = replace(job.limits, budget=_read_budget(body, thinking, tokenizer))
        prompt, asked = truncated(prompt, body, served.context), read_limit(body, 1)
        usual = served.defaults.max_tokens
        max_tokens = fit_context(len(prompt), asked, usual, served.context, chat.param)
        job.add_replies(prompt, max_tokens, alternatives, compile_format(form, job, dialect))
        self._hides_reasoning = not body.get("include_reasoning", bool, True)
        is_inline = body.choice("reasoning_format", ("auto", "deepseek", "none"), "auto") == "none"
        is_inline &= not self._hides_reasoning
        self._readers = [Reader(dialect, is_inline) for _ in job.replies]

    def read(self, delta: Delta) -> list[Piece]:
        pieces = self._readers[delta.index].push(delta.text, delta.finish_reason is not None)
        return [x for x in pieces if x.kind != "reasoning"] if self._hides_reasoning else pieces

    def ends_in_calls(self, delta: Delta) -> bool:
        return self._readers[delta.index].has_whole_calls and delta.finish_reason == "stop"


def _read_budget(body: Fields, thinking: Thinking, tokenizer: Tokenizer) -> Budget | None:
    count = body.integer(body.spelling(*_BUDGETS), -1)
    if count is None or count < 0 or not (thinking.is_open or thinking.may_open):
        return None
    marks = thinking.form.opening, thinking.form.closing
    opening, closing = map(tuple, tokenizer.encode_batch(marks, start=False))
    return Budget(count, None if thinking.is_open else opening, closing)
