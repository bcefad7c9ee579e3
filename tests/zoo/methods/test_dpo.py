import copy
import math
from pathlib import Path

import pytest
import transformers

from tests.zoo.families import samples
from tests.zoo.methods.conftest import (
    PLAIN_SGD,
    STRATEGIES,
    THEIR_RUN,
    THEIR_SGD,
    assert_devices_agree,
    assert_resumes,
    assert_same_update,
    decoder,
    logged,
    train,
    write_rows,
)
from zoo.data.text.fields import Ledger
from zoo.data.text.prompts import read_preference
from zoo.data.text.rows import RowError

PLAIN = [{"prompt": f"{n} is", "chosen": " good" + "!" * n, "rejected": " bad"} for n in range(4)]
ASKED, YES, NO = (
    [{"role": role, "content": text}]
    for role, text in [("user", "Q"), ("assistant", "yes"), ("assistant", "no")]
)
FORMS = {
    "plain": PLAIN,
    "implicit": [{s: row["prompt"] + row[s] for s in ("chosen", "rejected")} for row in PLAIN],
    "chat": [
        {"prompt": [{"role": "user", "content": str(n)}], "chosen": YES, "rejected": NO}
        for n in range(4)
    ],
}


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": ASKED, "chosen": YES, "rejected": NO},
        {"prompt": "Q", "chosen": YES, "rejected": NO},
        {"prompt": ASKED, "chosen": "yes", "rejected": "no"},
        {"chosen": ASKED + YES, "rejected": ASKED + NO},
        {"prompt": "Q", "chosen": ASKED + YES, "rejected": ASKED + NO},
        {"prompt": ASKED, "chosen": ASKED + YES, "rejected": ASKED + NO},
        {"prompt": ASKED, "chosen": {"from": "gpt", "value": "yes"}, "rejected": str(NO[0])},
    ],
)
def test_each_form_of_a_chat_reads_alike(row):
    prompt, sides = read_preference(row | {"system": "S"}, Ledger({}))
    assert (prompt.content, sides) == ([{"role": "system", "content": "S"}, *ASKED], [YES, NO])


@pytest.mark.parametrize(
    ("row", "phrase"),
    [
        ({"chosen": "yes", "rejected": "no"}, "no prompt"),
        ({"question": "Q", "chosen": "It is", "rejected": "It was"}, "--column prompt="),
        ({"prompt": "Q", "chosen": YES, "rejected": "no"}, "both"),
        ({"prompt": "other", "chosen": ASKED + YES, "rejected": ASKED + NO}, "assistant's turn"),
        ({"prompt": "Q", "chosen": None, "rejected": "no"}, "chosen must be text"),
        ({"prompt": "Q", "chosen": [YES[0] | {"weight": 0}], "rejected": NO}, "not to be trained"),
    ],
)
def test_rows_that_would_mislead_are_refused(row, phrase):
    with pytest.raises(RowError, match=phrase):
        read_preference(row, Ledger({}))


def test_a_dry_run_says_whether_the_template_is_used_and_shows_a_pair():
    decoder()
    Path("form.jinja").write_text(
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}<|endoftext|>{% endfor %}"
        "{% if add_generation_prompt %}<assistant>{% endif %}"
    )

    def outline(row):
        write_rows([row])
        outcome = train("dpo", "run", "--chat-template=form.jinja", "--dry-run", "--json")
        return outcome.json["prompts"], outcome.json["example"], "do not go through" in outcome.err

    shown = "chosen:\n{0}⟦yes<|endoftext|>⟧\n\nrejected:\n{0}⟦no<|endoftext|>⟧".format
    row, chat = {"chosen": "yes", "rejected": "no"}, "<user>Q<|endoftext|><assistant>"
    plain = "texts, which the replies go straight on from, with no template added"
    assert outline(row | {"prompt": "Q?"}) == (plain, shown("Q?"), True)
    assert outline(row | {"prompt": chat}) == (plain, shown(chat), False)
    templated = "messages, in the model's chat template"
    assert outline(row | {"prompt": ASKED}) == (templated, shown(chat), False)


def test_it_learns_and_resumes_only_with_its_own_reference(zoo):
    decoder()
    write_rows(PLAIN)
    results = assert_resumes("dpo", "--batch-size=1", "--lr=0.01")
    assert results["initial_val_loss"] == pytest.approx(math.log(2), abs=1e-4)
    assert results["reward_accuracy"] == 1 and results["val_loss"] < 0.5
    assert zoo("eval", "whole", "--json").json["val_loss"] == pytest.approx(results["val_loss"])
    assert zoo("eval", "base", "whole").refused("pass --data with text or chats")
    Path("book.txt").write_text("The river runs down to the sea. " * 4)
    assert zoo("export", "whole", "--out=export").code == 0
    scored = zoo("eval", "base", "whole", "export", "--data=book.txt", "--json").json["models"]
    before, after, exported = (each["val_loss"] for each in scored)
    assert before != after == pytest.approx(exported)
    write_rows(PLAIN, "other.jsonl")
    cramped = zoo("eval", "whole", "--data=other.jsonl", "--context=2")
    assert cramped.code == 1 and "Rows left out" in cramped.err and "--context" in cramped.err
    assert train("sft", "other").refused("zoo train dpo")
    assert train("dpo", "other", "--context=2").refused("raise --context")
    assert train("dpo", "other", "--set=task.loss_weights=1,2").refused("one weight for each")
    assert train("dpo", "other", "--lora=2", "--set=finetune.lora_dropout=0.1").refused("dropout")
    decoder(intermediate_size=32)
    assert zoo("train", "--resume", "--out=parts", "--steps=5").refused("other weights")


@pytest.mark.exhaustive
def test_pairs_whose_sides_are_alike_are_counted():
    decoder()
    same = [{"prompt": str(n), "chosen": " so it is", "rejected": " so it was"} for n in range(3)]
    write_rows(same)
    assert train("dpo", "run", "--context=6").refused("every pair", "raise --context")
    write_rows(same + PLAIN)
    assert "of 6 tokens: 3." in train("dpo", "run", "--context=6", "--dry-run").err


@pytest.mark.exhaustive
def test_reasoning_counts_though_the_template_has_no_form_for_it():
    decoder()
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}"
    Path("bare.jinja").write_text(template + "{% if add_generation_prompt %}assistant: {% endif %}")
    thought = [YES[0] | {"reasoning_content": "Hm"}]
    write_rows([{"prompt": ASKED, "chosen": thought, "rejected": YES}])
    flags = "--chat-template=bare.jinja", "--steps=1", "--batch-size=1"
    assert train("dpo", "run", *flags).code == 0
    plain = len("user: Q.assistant: yes.")
    assert logged("run", "num_tokens") == [2 * plain + len("<think>\nHm\n</think>\n\n")]


@pytest.mark.exhaustive
@pytest.mark.parametrize("flags", [[], ["--quantize=nf4"]], ids=["lora", "qlora"])
def test_under_adapters_the_reference_is_the_model_itself(flags):
    decoder(hidden_size=64)
    write_rows(PLAIN)
    flags = "--lora=2", "--batch-size=1", "--lr=0.01", *flags
    results = assert_resumes("dpo", *flags)
    assert results["initial_val_loss"] == pytest.approx(math.log(2), abs=1e-4)
    assert results["val_loss"] < 0.65
    assert "memory_frozen" not in train("dpo", "dry", *flags, "--dry-run", "--json").json


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["GPT2", "GptOss", "Qwen3.5"])
def test_in_bf16_a_narrow_reference_is_the_model_at_first(name):
    samples.save(samples.configure(name), "base")
    write_rows(PLAIN)
    flags = "--steps=1", "--batch-size=4", "--dtype=bf16", "--set=data.validation_share=0"
    assert train("dpo", "run", *flags).code == 0
    assert logged("run", "rewards/margins") == [pytest.approx(0, abs=2e-3)]


@pytest.mark.exhaustive
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_devices_agree(strategy):
    decoder()
    write_rows(PLAIN)
    assert_devices_agree("dpo", strategy, "--batch-size=3")


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", samples.SAMPLES)
def test_every_family_begins_at_its_reference_and_learns(name):
    samples.save(samples.configure(name), "base")
    write_rows(PLAIN)
    flags = "--steps=2", "--batch-size=4", "--lr=0.01", "--lora=2", "--set=data.validation_share=0"
    assert train("dpo", "run", *flags).code == 0
    first, second = logged("run", "rewards/margins")
    assert abs(first) < 1e-4 < second


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("form", "kinds"), [("plain", ["sigmoid"]), ("implicit", ["ipo"]), ("chat", ["sigmoid", "sft"])]
)
def test_twenty_steps_are_trls(form, kinds):
    import datasets
    import trl

    model, weights = decoder(), [1.0, 0.5][: len(kinds)]
    before = copy.deepcopy(model.state_dict())
    write_rows(FORMS[form])
    own = f"--set=task.loss_type={','.join(kinds)}", f"--set=task.loss_weights={weights}"
    outcome = train("dpo", "run", "--steps=20", "--batch-size=4", "--lr=0.002", *PLAIN_SGD, *own)
    assert outcome.code == 0, outcome.err
    settings = {"loss_type": kinds, "loss_weights": weights, "per_device_train_batch_size": 4}
    trainer = trl.DPOTrainer(
        model,
        samples.load("base"),
        trl.DPOConfig(
            "trl", max_steps=20, learning_rate=0.002, **settings, **THEIR_RUN, **THEIR_SGD
        ),
        train_dataset=datasets.Dataset.from_list(FORMS[form]),
        processing_class=transformers.AutoTokenizer.from_pretrained("base"),
    )
    trainer.train()
    of_logits = "entropy", "mean_token_accuracy", "logits/chosen", "logits/rejected"
    for name in (
        "loss",
        "rewards/chosen",
        "rewards/margins",
        "logps/rejected",
        "num_tokens",
        *of_logits,
    ):
        wanted = [each[name] for each in trainer.state.log_history[:20]]
        ours = logged("run", "train_loss" if name == "loss" else name)
        assert ours == pytest.approx(wanted, rel=1e-3, abs=2e-4), name
    assert_same_update("run", before, model.state_dict())
