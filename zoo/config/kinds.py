"""The kinds of data that a recipe's `data.name` picks, with the models and settings of each."""

from dataclasses import dataclass, replace

from zoo.data.images.standard import DATA_SETS
from zoo.models import MODELS, families_of


@dataclass(frozen=True)
class Kind:
    title: str
    models: tuple[str, ...]
    settings: tuple[str, ...]  # Beyond those that every kind has.
    wanted: str = ""  # What --data must give. Empty if there is a default.
    context: int = 0  # The usual length of a sequence, if the model's own is not shorter.


_OWN_DATA = (
    "data.validation_path",
    "data.validation_share",
    *("data.rules", "data.subset", "data.split", "data.validation_split", "data.columns"),
    "finetune.model",
    "finetune.commit",
    "train.checkpoint_activations",
)
_TOKENS = (
    *_OWN_DATA,
    "data.files",
    "data.tokenizer",
    "data.context",
    "data.weights",
    "data.template",
)

_SMALL_IMAGES = Kind(
    "images", tuple(MODELS), ("data.flip", "data.shift", "data.white_level", "eval.views")
)
_LANGUAGE = Kind(
    "language models",
    families_of("decoder"),
    (
        *(*_TOKENS, "data.separate_documents", "data.special_tokens"),
        *("finetune.lora_rank", "finetune.lora_alpha", "finetune.lora_layers", "finetune.quantize"),
        *("eval.samples", "eval.sample_tokens", "eval.prompts"),
    ),
    "a file or a folder of text or chats",
    context=1024,  # A model's own may be far longer than any memory has room to train at.
)
_BERT = Kind(
    "BERT",
    families_of("encoder"),
    (
        *_TOKENS,
        "data.text_column",
        "data.pair_column",
        "data.label_column",
        "data.label_case",
        "data.unanswerable",
    ),
    "text, a table of texts and labels, or questions in SQuAD's format",
    context=512,
)

KINDS = {
    **dict.fromkeys(DATA_SETS, _SMALL_IMAGES),
    "text": _LANGUAGE,
    "stdlib": replace(_LANGUAGE, wanted=""),  # With no path, Python's standard library.
    "images": Kind(
        "folders of pictures",
        families_of("image"),
        (
            *_OWN_DATA,
            "data.flip",
            "data.image_size",
            "data.least_area",
            "data.mixup",
            "data.workers",
            "data.top_folders",
            "data.white_level",
        ),
    ),
    "detect": _BERT,  # It becomes one of the next three, by what --data holds.
    "masked_text": _BERT,
    "labelled_text": replace(_BERT, wanted="a table of texts and labels", context=128),
    "questions": replace(_BERT, wanted="questions in SQuAD's format", context=384),
    "volumes": Kind(
        "volumes",
        families_of("volume"),
        (*_OWN_DATA, "data.flip", "data.workers", "eval.overlap"),
        "a folder of cases in KiTS19's layout",
    ),
}


def other_settings(kind: Kind) -> dict[str, str]:
    """The settings that mean nothing for this kind, each with the first kind that has it."""
    kinds = reversed(KINDS.values())
    return {key: each.title for each in kinds for key in each.settings if key not in kind.settings}
