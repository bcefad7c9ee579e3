"""Every layout of a tokenizer's folder gives transformers' tokens, before and after it is saved."""

import io
import json
import string

import pytest
import sentencepiece
import tokenizers
import transformers
from tokenizers import AddedToken, models, normalizers, pre_tokenizers

from zoo import ZooError
from zoo.tokenizer import Tokenizer, layouts
from zoo.tokenizer.pairs import PairTokenizer

TEXTS = ["The cat", " a  cat 12", "Café 猫\n", "a</s>cat </s> <new> a<new>", "[MASK] a [SEP] Cat"]
NEW = {"content": "<new>", "special": False, "normalized": False, "lstrip": True}
WORDS = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "[MASK]",
    "the",
    "The",
    "cat",
    "Cat",
    "cafe",
    "a",
    "猫",
]


def llama_2(normalized=False):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", *string.ascii_letters, "at", "▁a", "▁c", "▁cat"]
    backend = layouts.piece_model(pieces, dict.fromkeys(range(259, len(pieces)), 0), "<unk>")
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.add_special_tokens([AddedToken(each, normalized=normalized) for each in pieces[:3]])
    backend.post_processor = layouts.framing({"<s>": 1}, {})
    backend.decoder = layouts.piece_decoder(True)
    return backend


def llama_json(folder):
    llama_2().save(str(folder / "tokenizer.json"))


def llama_json_with_end(folder):
    backend = llama_2()
    backend.post_processor = layouts.framing({"<s>": 1}, {"</s>": 2})
    backend.save(str(folder / "tokenizer.json"))


def llama_model(folder):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["The cat sat on a mat", "a cat and the cafe"] * 9),
        model_writer=model,
        model_type="bpe",
        vocab_size=300,
        byte_fallback=True,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())


def gpt2():
    letters = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġa", "at", "ĠĠ", "<|endoftext|>"]
    merges = [("Ġ", "a"), ("a", "t"), ("Ġ", "Ġ")]
    backend = tokenizers.Tokenizer(models.BPE({e: n for n, e in enumerate(letters)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend


def gpt2_json(folder):
    gpt2().save(str(folder / "tokenizer.json"))


def gpt2_merges(folder):
    gpt2().model.save(str(folder))


def bert_words(folder):
    (folder / "vocab.txt").write_text("\n".join(WORDS) + "\n", "utf-8")


def bert_json(folder):
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    transformers.BertTokenizer(vocabulary).backend_tokenizer.save(str(folder / "tokenizer.json"))


def write(folder, make, settings, **others):
    folder.mkdir()
    make(folder)
    kind = make.__name__.partition("_")[0]
    for name, content in {"tokenizer_config": settings, **others}.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    (folder / "config.json").write_text(json.dumps({"model_type": kind}))
    return PairTokenizer if kind == "bert" else Tokenizer


LLAMA = {"tokenizer_class": "LlamaTokenizer"}


@pytest.mark.parametrize(
    ("make", "settings", "others"),
    [
        (llama_json, {"tokenizer_class": "PreTrainedTokenizerFast"}, {}),
        (llama_json, LLAMA | {"legacy": False}, {}),
        (llama_json, LLAMA | {"legacy": True}, {}),
        (llama_json, LLAMA | {"add_prefix_space": False, "add_bos_token": False}, {}),
        (llama_json, LLAMA | {"added_tokens_decoder": {"316": NEW}}, {}),
        (llama_json, LLAMA | {"additional_special_tokens": ["<new>"]}, {}),
        (llama_json, LLAMA | {"split_special_tokens": True}, {}),
        (llama_json, LLAMA, {"added_tokens": {"<new>": 316}}),
        (llama_json, LLAMA, {"special_tokens_map": {"eos_token": "<new>"}}),
        (llama_json_with_end, LLAMA, {}),
        (llama_model, LLAMA | {"add_bos_token": True}, {}),
        (gpt2_json, {}, {}),
        (gpt2_json, {"add_prefix_space": True}, {}),
        (gpt2_json, LLAMA | dict.fromkeys(("bos_token", "eos_token"), "<|endoftext|>"), {}),
        (gpt2_merges, {"add_bos_token": True}, {}),
        (bert_json, {}, {}),
        (bert_json, {"do_lower_case": False}, {}),
        (bert_json, {"strip_accents": False, "tokenize_chinese_chars": False}, {}),
        (bert_words, {"do_lower_case": False, "added_tokens_decoder": {"12": NEW}}, {}),
    ],
)
def test_the_tokens_are_those_of_transformers(tmp_path, make, settings, others):
    settings = settings | {"model_max_length": 77, "padding_side": "left"}
    source, saved = tmp_path / "source", tmp_path / "saved"
    kind = write(source, make, settings, **others)
    reference = transformers.AutoTokenizer.from_pretrained(source)
    wanted = reference(TEXTS)["input_ids"]
    ours = kind.from_folder(source)
    assert ours.encode_batch(TEXTS) == wanted
    assert kind is PairTokenizer or ours.hub_token_ids()["eos_token_id"] == reference.eos_token_id

    saved.mkdir()
    ours.save(saved)
    assert kind.from_folder(saved).encode_batch(TEXTS) == wanted
    assert transformers.AutoTokenizer.from_pretrained(saved)(TEXTS)["input_ids"] == wanted
    assert settings.items() <= json.loads((saved / "tokenizer_config.json").read_text()).items()
    rewritten = {"config.json", "tokenizer.json", "tokenizer_config.json"}
    for name in {path.name for path in source.iterdir()} - rewritten:
        assert (saved / name).read_bytes() == (source / name).read_bytes()


def test_berts_marks_come_once(tmp_path):
    tokenizer = write(tmp_path / "bert", bert_words, {}).from_folder(tmp_path / "bert")
    assert tokenizer.encode("[CLS] cat [SEP]") == tokenizer.encode("cat") == [2, 7, 3]
    assert tokenizer.encode("cat", start=False) == [7]


def test_a_normalized_special_token_is_a_token_wherever_it_stands():
    backend = llama_2(normalized=True)
    tokenizer = Tokenizer(backend.to_str(), {"eos_token": "</s>"})
    assert tokenizer.encode("a </s>a") == backend.encode("a </s>a").ids
    assert tokenizer.encode("a</s>") == [*tokenizer.encode("a"), 2]


def test_a_padding_token_that_the_model_has_no_row_for_is_left_out(tmp_path):
    write(folder := tmp_path / "model", llama_json, LLAMA | {"pad_token": "<pad>"})
    (folder / "config.json").write_text(json.dumps({"vocab_size": 316}))
    assert Tokenizer.from_folder(folder).vocabulary == 316


def test_the_template_for_tools_is_used_and_saved(tmp_path):
    templates = [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "cat"}]
    write(tmp_path / "model", llama_json, {"chat_template": templates})
    Tokenizer.from_folder(tmp_path / "model").save(tmp_path)
    ours = Tokenizer.from_folder(tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    chat = [{"role": "user", "content": "Hi"}]
    for tools, text in ((None, "a"), ([{"name": "f"}], "cat")):
        wanted = theirs.apply_chat_template(chat, tools)["input_ids"]
        assert ours.encode_chat(chat, tools=tools) == wanted == ours.encode(text, start=False)


def test_a_vocabulary_whose_class_is_unknown_is_refused(tmp_path):
    write(tmp_path / "bert", bert_words, {"tokenizer_class": "BertJapaneseTokenizer"})
    with pytest.raises(ZooError, match=r"Add tokenizer\.json"):
        PairTokenizer.from_folder(tmp_path / "bert")


def test_a_failure_in_the_library_is_an_error_of_ours():
    backend = tokenizers.Tokenizer(models.WordLevel({"a": 0}, unk_token="missing"))
    with pytest.raises(ZooError, match="tokenizer failed"):
        Tokenizer(backend.to_str(), {}).encode("b")
