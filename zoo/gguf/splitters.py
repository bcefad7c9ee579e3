"""The ways to cut a text into words that llama.cpp knows, by their names in tokenizer.ggml.pre."""

import json
from typing import Any, NamedTuple

from tokenizers import pre_tokenizers

from zoo.base.errors import ZooError
from zoo.tokenizer.layouts import QWEN_2_WORDS, QWEN_3_5_WORDS, SPACE, by_pattern


class Splitter(NamedTuple):
    step: Any
    whole_words: bool = False  # whether a word that is a token is taken without merging
    starts: bool = False  # whether a text gets the start token, if the file does not say


def _by_case(ending: str, digits: str) -> Any:
    """A word ends before its next capital."""
    lead = r"[^\r\n\p{L}\p{N}]?"
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = f"{lead}{upper}*{lower}+{ending}|{lead}{upper}+{lower}*{ending}|{digits}|"
    return by_pattern(words + r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+")


_GPT_2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
_DIGITS_FIRST = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), _GPT_2])
_GPT_4 = by_pattern(QWEN_2_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|"))

# Of names that mean the same, the first is written.
SPLITTERS = {
    **dict.fromkeys(("gpt-2", "olmo"), Splitter(_GPT_2)),
    **dict.fromkeys(("smollm", "starcoder", "refact"), Splitter(_DIGITS_FIRST)),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), Splitter(_GPT_4, True, True)),
    **dict.fromkeys(("dbrx", "smaug-bpe"), Splitter(_GPT_4)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), Splitter(by_pattern(QWEN_2_WORDS))),
    "qwen35": Splitter(by_pattern(QWEN_3_5_WORDS)),
    "gpt-4o": Splitter(_by_case("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", r"\p{N}{1,3}")),
    "tekken": Splitter(_by_case("", r"\p{N}"), True, True),
}


def find_splitter(definition: dict[str, Any]) -> str:
    """The name for a byte-level tokenizer.json. llama.cpp does not compose accents, as Qwen's asks;
    nearly all text has them composed already."""
    model, given = definition["model"], _steps(definition["pre_tokenizer"])
    if any(step["type"] != "NFC" for step in _steps(definition["normalizer"])):
        raise cannot_write("changes the text before it cuts it")
    is_plain = [(x["type"], x.get("add_prefix_space")) for x in given] == [("ByteLevel", False)]
    if is_plain and not model["merges"]:
        return "gpt-2"  # With no merges, it is all one where the words are cut.
    alike = [n for n, x in SPLITTERS.items() if _steps(json.loads(x.step.__getstate__())) == given]
    if not alike:
        raise cannot_write("cuts words in a way that llama.cpp has no name for")
    return max(alike, key=lambda n: SPLITTERS[n].whole_words == bool(model.get("ignore_merges")))


def has_space_prefix(definition: dict[str, Any]) -> bool:
    """Whether a tokenizer.json of SentencePiece's kind puts a space before a text."""
    has_prefix, has_spaces = False, False
    for step in _steps(definition["normalizer"]) + _steps(definition["pre_tokenizer"]):
        match step:
            case {"type": "Prepend", "prepend": prefix} if prefix == SPACE:
                has_prefix = True
            case {"type": "Replace", "pattern": {"String": " "}, "content": new} if new == SPACE:
                has_spaces = True
            case {"type": "Metaspace", "split": False, "prepend_scheme": scheme}:
                has_prefix, has_spaces = has_prefix or scheme != "never", True
            case {"type": "Split", "pattern": {"String": " "}} if has_spaces:  # None are left.
                pass
            case _:
                raise cannot_write(f"has a {step['type']} step that SentencePiece lacks")
    return has_prefix


def cannot_write(fault: str) -> ZooError:
    return ZooError(
        f"the model's tokenizer {fault}, so it cannot be written as GGUF. Pass --out with a folder."
    )


def _steps(given: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Without the settings that change no token, or that older files leave out."""
    steps = given.get("pretokenizers", given.get("normalizers", [given])) if given else []
    usual = [{"use_regex": True, **step, "trim_offsets": None} for step in steps]
    for step in usual:
        if (step.get("behavior"), step.get("invert")) == ("Removed", True):  # All text matches.
            step |= {"behavior": "Isolated", "invert": False}
    return usual
