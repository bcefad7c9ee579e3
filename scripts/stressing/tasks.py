"""A tiny run of each kind of task: what writes its files, and returns `zoo train`'s arguments."""

import json
from collections.abc import Callable
from pathlib import Path

import transformers

from benchmarks.phantoms import write_cases
from stressing import samples

Arguments = tuple[object, ...]
_TOKENS = "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "film", "is", "a", "in", "what"
_DECODER = "--context=96", "--batch-size=2"
_REWARD = "def short(completions, **others):\n    return [-len(set(str(x))) for x in completions]\n"


def _decoder(folder: Path, name: str = "base", layers: int = 1) -> Path:
    return samples.model(name, folder, layers, context=96)


def _encoder(folder: Path) -> Path:
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(_TOKENS), num_hidden_layers=1, **sizes)
    transformers.logging.disable_progress_bar()
    transformers.BertForPreTraining(config).save_pretrained(base := folder / "base")
    (base / "vocab.txt").write_text("\n".join(_TOKENS))
    return base


def _rows(folder: Path, *fields: str) -> Path:
    texts = samples.sentences(40 * len(fields))
    rows = ({name: next(texts) for name in fields} for _ in range(40))
    (path := folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return path


def _pretraining(folder: Path) -> Arguments:
    samples.chat_lines(folder, 40)
    (recipe := folder / "recipe.toml").write_text(samples.RECIPE, "utf-8")
    return recipe, "--accumulate=2", "--set=model.dropout=0.1"


def _on_chats(recipe: str, *flags: object) -> Callable[[Path], Arguments]:
    def arguments(folder: Path) -> Arguments:
        given = "--from", _decoder(folder), "--data", samples.chat_lines(folder, 40)
        return recipe, *given, *_DECODER, "--set=eval.samples=0", *flags

    return arguments


def _preferences(folder: Path) -> Arguments:
    rows = _rows(folder, "prompt", "chosen", "rejected")
    return "dpo", "--from", _decoder(folder), "--data", rows, *_DECODER, "--lora=2"


def _rewards(folder: Path) -> Arguments:
    (code := folder / "rewards.py").write_text(_REWARD)
    given = "--from", _decoder(folder), "--data", _rows(folder, "prompt"), f"--reward={code}:short"
    return "grpo", *given, "--context=96", "--batch-size=8", "--set=task.max_completion_length=4"


def _on_texts(recipe: str, write: Callable[[Path], Path]) -> Callable[[Path], Arguments]:
    return lambda at: (recipe, "--from", _encoder(at), "--data", write(at), "--batch-size=4")


def _pictures(folder: Path) -> Arguments:
    small = "--set=data.image_size=8", "--set=model.widths=[8,8,8,8]", "--batch-size=4"
    return "resnet18", "--data", samples.pictures(folder, 40), *small


def _volumes(folder: Path) -> Arguments:
    small = "--set=model.size=tiny", "--set=model.patch=[16,16,16]"
    return "unet3d", "--data", write_cases(folder / "cases", 4, side=30), *small


TASKS: dict[str, Callable[[Path], Arguments]] = {
    "pretraining": _pretraining,
    "lora": _on_chats("sft", "--lora=2", "--set=finetune.lora_dropout=0.1"),
    "distill": lambda at: _on_chats("distill", "--teacher", _decoder(at, "teacher", 2))(at),
    "dpo": _preferences,
    "grpo": _rewards,
    "embed": _on_texts("embed", lambda at: _rows(at, "anchor", "positive")),
    "labels": _on_texts("classify", lambda at: samples.labelled("rows.csv", at, 40)),
    "questions": _on_texts("bert", lambda at: samples.question_lines(at, 40)),
    "masked": _on_texts("bert", lambda at: samples.text(at, 2000)),
    "pictures": _pictures,
    "volumes": _volumes,
}
