"""What ends a reply in a GGUF file, and what llama.cpp makes of a template that we write."""

import gguf
import jinja2
import pytest
from gguf import TokenType

from tests.zoo.language.gguf_files import byte_tokens, write
from zoo.gguf.file import GGUFFile
from zoo.gguf.vocabulary import read_tokenizer, write_tokenizer
from zoo.tokenizer import Tokenizer

CHAT = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize("kind", [TokenType.NORMAL, TokenType.USER_DEFINED, TokenType.CONTROL])
def test_a_usual_end_of_turn_ends_a_reply_whatever_its_type(tmp_path, kind):
    settings = {"general.architecture": "llama", **byte_tokens()}
    settings["tokenizer.ggml.tokens"].append("<|im_end|>")
    settings["tokenizer.ggml.token_type"].append(int(kind))
    tokenizer = read_tokenizer(GGUFFile(write(tmp_path / "m.gguf", settings, {})))
    assert tokenizer.end_tokens == (256, 257)
    assert tokenizer.encode("a<|im_end|>") == [97, 257]


def test_a_template_writes_no_start_token_if_we_have_none(tmp_path):
    ours, writer = Tokenizer.byte_level(), gguf.GGUFWriter(tmp_path / "m.gguf", "gpt2")
    write_tokenizer(writer, ours, 257)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    template = gguf.GGUFReader(writer.path).get_field("tokenizer.chat_template").contents()
    text = jinja2.Template(template, trim_blocks=True).render(
        messages=CHAT, add_generation_prompt=True, bos_token=","
    )
    assert list(text.encode()) == ours.encode_chat(CHAT)
    again = read_tokenizer(GGUFFile(writer.path))
    assert (again.chat_template, again.encode_chat(CHAT)) == (
        ours.chat_template,
        list(text.encode()),
    )
