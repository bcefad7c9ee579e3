"""Tiny bases of every kind, and their outputs here and under peft."""

from dataclasses import dataclass

import numpy as np
import peft
import timm
import torch
import transformers

import engine
from tests.zoo.encoders import samples as encoders
from tests.zoo.images import samples as images
from tests.zoo.language import references

TOKENS = np.random.default_rng(0).integers(5, 250, (2, 12))
IMAGES = np.random.default_rng(0).normal(size=(2, 3, images.SIZE, images.SIZE)).astype(np.float32)


@dataclass(frozen=True)
class Base:
    """`kind` is a model_type, or an architecture of timm."""

    kind: str
    head: str = "classes"  # that an encoder is loaded with

    @property
    def inputs(self):
        return IMAGES if self.kind in (*images.TIMM, *images.TRANSFORMERS) else TOKENS

    def save(self, folder):
        """An encoder has its masked words, and an image model 5 classes."""
        if self.kind in references.CONFIGS:
            references.save(references.CONFIGS[self.kind](), folder)
        elif self.inputs is IMAGES:
            images.save(folder, self.kind, 5)
        else:
            encoders.save(folder, self.kind, "tokens")

    def theirs(self, folder, classes=3):
        """With a new head."""
        if self.kind in references.CONFIGS:
            return references.load(folder)
        if self.kind in images.TIMM:
            return timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=classes)
        if self.inputs is IMAGES:
            return transformers.AutoModelForImageClassification.from_pretrained(
                folder, num_labels=classes, ignore_mismatched_sizes=True
            )
        auto, settings = encoders.HEADS[self.head]
        return auto.from_pretrained(folder, **{"num_labels": classes} if settings else {})

    def under_peft(self, folder, adapter, classes=3):
        return self.outputs(peft.PeftModel.from_pretrained(self.theirs(folder, classes), adapter))

    def outputs(self, model):
        if isinstance(model, engine.nn.Module):
            with engine.no_grad():
                return model(engine.tensor(self.inputs)).numpy()
        model = model.eval().get_base_model() if isinstance(model, peft.PeftModel) else model.eval()
        with torch.no_grad():
            found = model(torch.tensor(self.inputs))
        if isinstance(found, torch.Tensor):
            return found.numpy()
        if "start_logits" in found:
            return torch.stack([found.start_logits, found.end_logits], 2).numpy()
        return (found.logits if "logits" in found else found.last_hidden_state).numpy()


def peft_adapter(base, folder="base", out="adapter", **settings):
    """Saves the base and an adapter that has learnt something. Returns their outputs."""
    base.save(folder)
    settings = {"r": 2, "lora_alpha": 3, "target_modules": "all-linear"} | settings
    model = peft.get_peft_model(base.theirs(folder), peft.LoraConfig(**settings))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.2 * torch.randn_like(parameter))
    model.peft_config["default"].base_model_name_or_path = folder
    model.save_pretrained(out)
    return base.outputs(model)
