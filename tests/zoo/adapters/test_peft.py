"""peft loads our adapters and we load peft's, with the same outputs."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers

import engine
import zoo as library
from tests.zoo.adapters.conftest import TOKENS, Base, peft_adapter
from tests.zoo.agreement import assert_close, usually
from tests.zoo.language.references import edit_json
from zoo import hub, lora

LLAMA = Base("llama")
THEIRS = {
    "llama": (LLAMA, {"task_type": "CAUSAL_LM", "use_rslora": True, "lora_dropout": 0.3}),
    "patterns": (
        LLAMA,
        {
            **{"target_modules": ["q_proj", "up_proj"], "layers_to_transform": [1]},
            **{"rank_pattern": {"q_proj": 4}, "alpha_pattern": {r"mlp\.up_.*": 7}},
        },
    ),
    "excluded": (LLAMA, {"target_modules": ".*_proj", "exclude_modules": ["k_proj"]}),
    "tied head": (LLAMA, {"target_modules": ["v_proj", "lm_head"]}),
    "whole embedding": (LLAMA, {"modules_to_save": ["embed_tokens"]}),
    "whole head": (LLAMA, {"modules_to_save": ["embed_tokens", "lm_head", "norm"]}),
    "gpt2": (Base("gpt2"), {"bias": "all", "fan_in_fan_out": True}),
    "whole turned": (Base("gpt2"), {"target_modules": ["c_attn"], "modules_to_save": ["c_fc"]}),
    "distilbert": (Base("distilbert"), {"task_type": "SEQ_CLS"}),
    "roberta": (Base("roberta"), {"task_type": "SEQ_CLS", "target_modules": ["query", "dense"]}),
    "tags": (
        Base("bert", "tags"),
        {"task_type": "TOKEN_CLS", "target_modules": ["key"], "bias": "lora_only"},
    ),
    "spans": (Base("mpnet", "spans"), {"task_type": "QUESTION_ANS", "target_modules": ["q", "o"]}),
    "features": (Base("distilbert", "none"), {"task_type": "FEATURE_EXTRACTION"}),
    "masked": (Base("modernbert", "tokens"), {"target_modules": ["Wqkv", "dense"]}),
    "modernbert": (Base("modernbert"), {"task_type": "SEQ_CLS"}),
    "vit": (Base("vit"), {"target_modules": ["q_proj", "fc2"], "modules_to_save": ["classifier"]}),
    "resnet": (
        Base("resnet"),
        {"target_modules": ["convolution"], "modules_to_save": ["classifier", "normalization"]},
    ),
    "timm": (Base("resnet18d"), {"target_modules": ["conv2"], "modules_to_save": ["fc"]}),
}
OURS = [
    *(Base(kind) for kind in ("llama", "gpt2", "bert", "distilbert", "roberta", "modernbert")),
    *(Base("mpnet", "tags"), Base("modernbert", "spans"), Base("bert", "tokens")),
    *(Base(kind) for kind in ("vit", "dinov2", "convnext", "resnet")),
    *(Base(kind) for kind in ("vit_small_patch16_224", "convnext_atto", "resnet18d")),
]


@pytest.mark.parametrize("case", usually(THEIRS, "llama", "distilbert"))
def test_pefts_adapter_loads_merges_and_goes_back(zoo, case):
    base, settings = THEIRS[case]
    expected = peft_adapter(base, **settings)
    assert_close(base.outputs(library.load("adapter")), expected)
    assert zoo("export", "adapter", "--out", "merged").code == 0
    assert_close(base.outputs(library.load("merged")), expected)
    assert zoo("export", "adapter", "--adapter", "--out", "again").code == 0
    assert_close(base.under_peft("base", "again"), expected)


def learnt(base, **options):
    """Our own model over a saved base, with a new head and adapters that change it."""
    source = library.load("base")
    config = source.config
    if hasattr(config, "with_classes"):
        config = config.with_classes(("a", "b", "c"))
    elif hasattr(config, "with_head"):
        config = config.with_head(base.head, ("a", "b", "c") * (base.head in ("classes", "tags")))
    model, new = hub.build_model(config), config.layers_unlike(source.config)
    kept = {n: x for n, x in source.state_dict().items() if not lora.lies_in(n, new)}
    model.load_state_dict(kept, strict=False)
    with engine.no_grad():
        for parameter in lora.adapt(model, 2, 3, **options).parameters():
            if parameter.requires_grad:
                parameter.add_(0.2 * engine.randn_like(parameter))
    return model.eval()


@pytest.mark.parametrize(
    "base", usually(OURS, Base("distilbert")), ids=lambda base: f"{base.kind}-{base.head}"
)
def test_peft_loads_our_adapter(base):
    base.save("base")
    model = learnt(base, dropout=0.1, rank_stabilized=True)
    library.save(model, "adapter", adapter_of="base")
    expected = base.outputs(model)
    assert_close(base.under_peft("base", "adapter"), expected)
    assert_close(base.outputs(loaded := library.load("adapter")), expected)
    assert getattr(loaded.config, "labels", ()) == getattr(model.config, "labels", ())
    assert_close(base.outputs(lora.merge(model)), expected)


def test_layers_are_chosen_by_pefts_names_or_ours(zoo):
    LLAMA.save("base")
    for number, patterns in enumerate((["q_proj", "mlp.up_proj"], ["*.query", "*.up"])):
        library.save(learnt(LLAMA, patterns=patterns), f"out{number}", adapter_of="base")
        assert peft.LoraConfig.from_pretrained(f"out{number}").target_modules == {
            "q_proj",
            "up_proj",
        }
    flags = "--from=base", "--lora=2", "--set=finetune.lora_layers=v_proj,qproj", "--dry-run"
    assert zoo("train", "sft", *flags).refused("no linear layer with qproj.")


@pytest.mark.exhaustive
def test_dropout_disturbs_as_much_as_in_peft():
    layer = engine.nn.Sequential(engine.nn.Linear(16, 16))
    lora.adapt(layer, 2, 3, ["0"], dropout=0.25)
    theirs = peft.get_peft_model(
        torch.nn.Sequential(torch.nn.Linear(16, 16)),
        peft.LoraConfig(r=2, lora_alpha=3, lora_dropout=0.25, target_modules=["0"]),
    )
    spreads = []
    for model, tensors in ((layer, engine), (theirs, torch)):
        tensors.manual_seed(0)
        for parameter in model.parameters():
            tensors.nn.init.ones_(parameter)
        with tensors.no_grad():
            spreads.append(model.train()(tensors.ones(4096, 16))[:, 0].numpy().std())
            assert model.eval()(tensors.ones(4096, 16)).numpy().std() == 0
    assert spreads[0] == pytest.approx(spreads[1], rel=0.05)


@pytest.mark.exhaustive
def test_an_adapter_is_a_model_for_every_command(zoo):
    peft_adapter(LLAMA, task_type="CAUSAL_LM")
    assert zoo("export", "adapter", "--out", "merged").code == 0
    Path("book.txt").write_text("The river runs down to the sea. " * 12)
    for command, key in (
        (("generate", "{}", "Hi", "--temperature=0", "--max-tokens=6"), "text"),
        (("eval", "{}", "--data=book.txt", "--context=16"), "val_loss"),
    ):
        found = [
            zoo(*(each.format(name) for each in command), "--json").json[key]
            for name in ("adapter", "merged", "base")
        ]
        assert found[0] == pytest.approx(found[1], abs=1e-4)
        assert found[0] != found[2]


def test_an_adapter_beside_the_weights_is_applied_once(zoo):
    expected = peft_adapter(LLAMA)
    shutil.copytree("adapter", "base", dirs_exist_ok=True)
    assert_close(LLAMA.outputs(library.load("base")), expected)
    assert zoo("export", "base", "--out", "merged").code == 0
    assert_close(LLAMA.outputs(library.load("merged")), expected)


@pytest.mark.exhaustive
def test_added_tokens_come_with_their_rows():
    LLAMA.save("base")
    base = LLAMA.theirs("base")
    base.resize_token_embeddings(260)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, init_lora_weights=False))
    model.save_pretrained("adapter")
    assert_close(LLAMA.outputs(library.load("adapter")), LLAMA.outputs(model))


@pytest.mark.exhaustive
@pytest.mark.parametrize("how", [{"quantize": "int8"}, {"device": ["cpu:0", "cpu:1"]}])
def test_an_adapter_goes_over_a_packed_or_sharded_base(how):
    expected = peft_adapter(LLAMA, modules_to_save=["lm_head"])
    model = library.load("adapter", strategy="fsdp", **how)
    with engine.no_grad():
        assert_close(model(engine.tensor(TOKENS, device=model.device)), expected, 0.05)


@pytest.mark.exhaustive
def test_transformers_loads_our_adapter_by_itself():
    LLAMA.save("base")
    library.save(
        model := learnt(LLAMA), "adapter", library.load_tokenizer("base"), adapter_of="base"
    )
    for auto in (transformers.AutoModelForCausalLM, peft.AutoPeftModelForCausalLM):
        assert_close(LLAMA.outputs(auto.from_pretrained("adapter")), LLAMA.outputs(model))


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    peft_adapter(LLAMA, str(folder / "base"), folder / "adapter", target_modules=["q_proj"])
    return folder / "adapter"


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"lora_bias": True}, "lora_bias"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"a_setting_of_next_year": 3}, "a_setting_of_next_year"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"task_type": "SEQ_CLS"}, "task_type"),
        ({"r": 4}, r"has shape \[2, 32\], not \[4, 32\]"),
        ({"lora_alpha": "3"}, "lora_alpha"),
        ({"target_modules": ["q_proj", "v_proj"]}, "v_proj.lora_A.weight is missing"),
        ({"target_modules": "("}, "not a pattern"),
        ({"layers_to_transform": 0}, "layers.1.self_attn.q_proj has weights"),
        ({"base_model_name_or_path": None}, "does not say which model"),
        ({"base_model_name_or_path": "./gone"}, "adapts ./gone"),
        ({"base_model_name_or_path": "adapter"}, "adapts an adapter"),
    ],
)
def test_other_settings_are_refused_by_name(sound, change, phrase):
    edit_json(shutil.copytree(sound, Path("adapter")) / "adapter_config.json", **change)
    with pytest.raises(library.ZooError, match=phrase):
        library.load("adapter")


def test_every_setting_of_peft_is_honoured_or_refused(sound):
    """So that a new one whose default is not off fails here, and not for users."""
    table = json.loads((sound / "adapter_config.json").read_text())
    assert table.keys() >= peft.LoraConfig().to_dict().keys()
    assert hub.read_adapter(sound).layers.keys() == {f"blocks.{n}.attention.query" for n in (0, 1)}
