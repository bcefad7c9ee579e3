"""Models of transformers and timm, at tiny sizes, train as they do in PyTorch."""

import peft
import pytest
import timm
import torch
import transformers

import engine
import zoo_torch

TEXT = {
    **{"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1},
    **{"num_attention_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
}
DECODER = {**TEXT, "num_key_value_heads": 1, "head_dim": 16}
EXPERTS = {**DECODER, "num_experts_per_tok": 2}
BOTH = {"vocab_size": 64, "d_model": 32, "decoder_start_token_id": 0}
LAYERS = {
    f"{side}_{key}": n
    for side in ("encoder", "decoder")
    for key, n in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 48))
}
SEEING = {key: TEXT[key] for key in list(TEXT)[1:5]} | {"image_size": 32, "patch_size": 8}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
TRANSFORMERS = {
    **dict.fromkeys(("llama", "qwen2", "qwen3", "gemma", "olmo2", "phi3", "starcoder2"), DECODER),
    **{kind: {**DECODER, "sliding_window": 4} for kind in ("mistral", "gemma2", "gemma3_text")},
    **dict.fromkeys(("gpt2", "gpt_neox", "bloom", "falcon", "phi"), TEXT),
    **dict.fromkeys(("bert", "roberta", "electra", "mpnet", "modernbert", "deberta-v2"), TEXT),
    "albert": {**TEXT, "embedding_size": 16},
    "opt": {**TEXT, "ffn_dim": 48, "word_embed_proj_dim": 32},
    "mixtral": {**EXPERTS, "num_local_experts": 4},
    "t5": {**BOTH, "d_kv": 16, "d_ff": 48, "num_layers": 1, "num_heads": 2},
    "bart": BOTH | LAYERS,
    **dict.fromkeys(("vit", "dinov2", "beit", "clip_vision_model"), SEEING),
    "swin": {"image_size": 32, "embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 4},
    "convnext": {**STAGES, "num_stages": 2},
    "resnet": {**STAGES, "embedding_size": 8},
}
TIMM = {
    **{name: {} for name in ("test_efficientnet", "test_byobnet", "test_nfnet", "test_resnet")},
    "test_convnext2": {},
    "test_vit3": {"img_size": 32},
    "test_mambaout": {},
}


def calm(config):
    """With no dropout, as the libraries draw different numbers."""
    for name, value in vars(config).items():
        if "drop" in name and isinstance(value, float):
            setattr(config, name, 0.0)
    return config


def inputs_of(model):
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(2, 3, 32, 32)}
    tokens, mask = torch.randint(3, 64, (2, 9)), (torch.arange(9) < torch.tensor([[9], [6]])).long()
    targets = (
        {"decoder_input_ids": tokens[:, :5].clone()} if model.config.is_encoder_decoder else {}
    )
    return {"input_ids": tokens, "attention_mask": mask, **targets}


def first_output(model, inputs):
    return model(**inputs)[0]


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", TRANSFORMERS)
def test_a_model_of_transformers(kind, agree):
    config = calm(transformers.AutoConfig.for_model(kind, **TRANSFORMERS[kind]))
    model = transformers.AutoModel.from_config(config).train()
    agree(model, inputs_of(model), call=first_output, tolerance=1e-3)
    assert zoo_torch.left_to_pytorch() == ["autograd_function_apply"] * (kind == "bloom")


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["gpt2", "mixtral", "modernbert", "t5"])
def test_a_loss_under_autocast(kind, agree):
    def loss(model, inputs):
        with torch.autocast(inputs["input_ids"].device.type, torch.bfloat16):
            return model(**inputs, labels=inputs.get("decoder_input_ids", inputs["input_ids"]))[0]

    head = {"modernbert": "MaskedLM", "t5": "Seq2SeqLM"}.get(kind, "CausalLM")
    config = calm(transformers.AutoConfig.for_model(kind, **TRANSFORMERS[kind]))
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config).train()
    agree(model, inputs_of(model), call=loss, tolerance=0.05)
    assert not zoo_torch.left_to_pytorch()


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", TIMM)
def test_a_model_of_timm(name, agree):
    size = TIMM[name].get("img_size", 64)
    model = timm.create_model(name, num_classes=5, **TIMM[name])
    agree(model, torch.randn(4, 3, size, size), tolerance=1e-3)
    assert not zoo_torch.left_to_pytorch()


@pytest.mark.exhaustive
def test_the_trainer_of_transformers_with_adapters(tmp_path):
    rows = [torch.randint(3, 64, (length,)) for length in range(5, 11)]

    def losses(compiles):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model("llama", **DECODER)
        model = transformers.AutoModelForCausalLM.from_config(config)
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
        if compiles:
            model.compile(backend="zoo")
        settings = transformers.TrainingArguments(
            tmp_path,
            **{"per_device_train_batch_size": 1, "num_train_epochs": 1, "learning_rate": 0.01},
            **{"logging_steps": 1, "save_strategy": "no", "use_cpu": True, "report_to": []},
        )
        data = [{"input_ids": row, "labels": row} for row in rows]
        (trainer := transformers.Trainer(model, settings, train_dataset=data)).train()
        return [entry["loss"] for entry in trainer.state.log_history[:-1]]

    with engine.profile() as profile:
        assert losses(True) == pytest.approx(losses(False), 1e-3)
    assert profile.kernels and not zoo_torch.left_to_pytorch()
