"""Tiny image models that transformers and timm save, under settings that are not the defaults."""

import timm
import torch
import transformers

from tests.zoo.agreement import randomized

SIZE = 32
_VIT = {
    **{"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 8},
    **{"layer_norm_eps": 1e-2, "hidden_act": "gelu_new"},
}
TRANSFORMERS = {
    "vit": _VIT | {"image_size": SIZE, "intermediate_size": 24, "qkv_bias": False},
    "dinov2": _VIT | {"image_size": 56, "mlp_ratio": 2},
    "convnext": {
        **{"depths": [1, 2], "hidden_sizes": [8, 16], "num_stages": 2, "patch_size": 2},
        **{"layer_norm_eps": 1e-2, "hidden_act": "relu", "drop_path_rate": 0.1},
    },
    "resnet": {"depths": [1] * 4, "hidden_sizes": [16, 16, 32, 32]},
}
_TIMM_VIT = {"embed_dim": 16, "depth": 1, "num_heads": 2, "patch_size": 8, "img_size": SIZE}
_TIMM_RESNET = {"layers": [1] * 4, "channels": [8] * 4}
_TIMM_CONVNEXT = {"depths": [1] * 4, "dims": [8] * 4}
TIMM = {
    "vit_small_patch16_224": _TIMM_VIT | {"mlp_ratio": 1.5, "global_pool": "avg"},
    "vit_base_patch14_dinov2": _TIMM_VIT,
    "vit_giant_patch14_reg4_dinov2": _TIMM_VIT | {"mlp_ratio": 3},
    "convnext_tiny": _TIMM_CONVNEXT,
    "convnext_atto": _TIMM_CONVNEXT | {"ls_init_value": 0},
    "resnet18d": _TIMM_RESNET | {"stem_width": 8},
    "resnet26t": _TIMM_RESNET | {"stem_width": 8},
    "resnext50d_32x4d": _TIMM_RESNET | {"stem_width": 8, "cardinality": 2, "base_width": 32},
}


def save(folder, kind, classes=3, **changes):
    """`kind` is a model_type of transformers or an architecture of timm. Returns the model."""
    if kind in TIMM:
        arguments = TIMM[kind] | changes
        model = randomized(timm.create_model(kind, num_classes=classes, **arguments))
        options = {"model_args": arguments, "data_config": {"input_size": (3, SIZE, SIZE)}}
        timm.models.save_for_hf(model, folder, safe_serialization=True, **options)
        return model
    settings = TRANSFORMERS[kind] | changes | ({"num_labels": classes} if classes else {})
    auto = transformers.AutoModelForImageClassification if classes else transformers.AutoModel
    model = randomized(auto.from_config(transformers.AutoConfig.for_model(kind, **settings)))
    model.save_pretrained(folder)
    transformers.BitImageProcessorPil(size=SIZE + 3, crop_size=SIZE).save_pretrained(folder)
    return model


def load(folder, kind, classes=3):
    if kind in TIMM or kind == "resnet":
        return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    auto = transformers.AutoModelForImageClassification if classes else transformers.AutoModel
    model, report = auto.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def outputs_of(reference, images, **options):
    """Logits, or with no head the features."""
    found = reference(torch.tensor(images), **options)
    if isinstance(found, torch.Tensor):
        return found
    if "logits" in found:
        return found.logits
    states = found.last_hidden_state
    return states[:, 0] if states.ndim == 3 else found.pooler_output.flatten(1)
