"""Tiny encoders that transformers saves, under settings that are not its defaults."""

import string

import tokenizers
import transformers

from tests.zoo.agreement import randomized

_PIECES = [*string.ascii_lowercase, *".,?", "ann", "rome", "film"]
_WORD_PIECES = [*_PIECES, *(f"##{letter}" for letter in string.ascii_lowercase)]
_BERT_MARKS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_ROBERTA_MARKS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
VOCABULARY = 264
_SIZES = {
    **{"vocab_size": VOCABULARY, "max_position_embeddings": 160, "hidden_size": 16},
    **{"num_hidden_layers": 1, "num_attention_heads": 2},
}
_BERT = _SIZES | {"intermediate_size": 24, "layer_norm_eps": 1e-2, "hidden_act": "gelu_new"}
SETTINGS = {
    "bert": _BERT,
    "distilbert": _SIZES | {"hidden_dim": 24, "activation": "relu"},
    "roberta": _BERT | {"type_vocab_size": 1},
    "xlm-roberta": _BERT | {"type_vocab_size": 2},
    "mpnet": _BERT,
    "modernbert": {
        **_SIZES,
        **{"num_hidden_layers": 2, "intermediate_size": 24, "norm_eps": 1e-2},
        **{"local_attention": 6, "global_rope_theta": 900.0, "local_rope_theta": 50.0},
        **{"hidden_activation": "silu", "classifier_activation": "relu"},
        **{"classifier_pooling": "mean", "decoder_bias": False},
        **dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias", "classifier_bias"), True),
        **{f"{role}_token_id": n for role, n in (("pad", 0), ("cls", 2), ("sep", 3))},
        **{"bos_token_id": 2, "eos_token_id": 3},
    },
}
_LABELS = {"id2label": {0: "O", 1: "B-PER", 2: "I-PER"}}
HEADS = {
    "tokens": (transformers.AutoModelForMaskedLM, {}),
    "classes": (transformers.AutoModelForSequenceClassification, _LABELS),
    "multilabel": (
        transformers.AutoModelForSequenceClassification,
        _LABELS | {"problem_type": "multi_label_classification"},
    ),
    "scores": (transformers.AutoModelForSequenceClassification, {"num_labels": 1}),
    "tags": (transformers.AutoModelForTokenClassification, _LABELS),
    "spans": (transformers.AutoModelForQuestionAnswering, {}),
    "none": (transformers.AutoModel, {}),
}


def tokenizer(family):
    def numbered(*parts):
        return {piece: n for n, piece in enumerate(piece for part in parts for piece in part)}

    if family == "roberta":
        letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        return transformers.RobertaTokenizer(
            numbered(_ROBERTA_MARKS, letters, ["an", "Ġan"]), [("a", "n"), ("Ġ", "an")]
        )
    if family == "xlm-roberta":
        pieces = [*_ROBERTA_MARKS, "▁", *_PIECES, "▁film"]
        return transformers.XLMRobertaTokenizer([(piece, -1.0) for piece in pieces])
    if family == "mpnet":
        return transformers.MPNetTokenizer(numbered(_ROBERTA_MARKS, ["[UNK]"], _WORD_PIECES))
    kind = transformers.BertTokenizer if family == "bert" else transformers.DistilBertTokenizer
    return kind(numbered(_BERT_MARKS, _WORD_PIECES))


def save(folder, family, head, **changes):
    """Returns the model."""
    auto, settings = HEADS[head]
    config = transformers.AutoConfig.for_model(family, **SETTINGS[family] | settings | changes)
    model = randomized(auto.from_config(config))
    model.save_pretrained(folder)
    tokenizer(family).save_pretrained(folder)
    return model


def load(folder, head):
    model, report = HEADS[head][0].from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model
