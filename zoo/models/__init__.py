"""The models. A recipe's [model] table names one of them and gives its arguments."""

from zoo.models import unet3d
from zoo.models.base import Settings
from zoo.models.cifar import CifarNet
from zoo.models.decoders import (
    gemma,
    gemma4,
    gpt2,
    gpt_oss,
    granite,
    llama,
    mistral,
    nanochat,
    olmo2,
    phi3,
    qwen,
    qwen3_5,
    smollm3,
)
from zoo.models.decoders.gpt2 import GPT2, GPT2Config
from zoo.models.decoders.llama import Llama, LlamaConfig
from zoo.models.decoders.rotary import RopeScaling
from zoo.models.embedder import Embedder
from zoo.models.encoders import bert, distilbert, modernbert, mpnet, roberta
from zoo.models.encoders.bert import Bert, BertConfig
from zoo.models.family import Family
from zoo.models.images import convnext, resnet, vit
from zoo.models.images.resnet import ResNet, ResNetConfig
from zoo.models.mnist import MnistNet
from zoo.models.unet3d import UNet3D, UNet3DConfig

__all__ = [
    "FAMILIES",
    "GPT2",
    "Bert",
    "BertConfig",
    "CifarNet",
    "Embedder",
    "GPT2Config",
    "Llama",
    "LlamaConfig",
    "MnistNet",
    "ResNet",
    "ResNetConfig",
    "RopeScaling",
    "UNet3D",
    "UNet3DConfig",
]

# Made from their own arguments, for a set of small images.
MODELS: dict[str, type] = {"CifarNet": CifarNet, "MnistNet": MnistNet}

FAMILIES: dict[str, Family] = {
    family.name: family
    for family in (
        # Decoders
        gpt2.GPT_2,
        llama.LLAMA,
        qwen.QWEN_2,
        qwen.QWEN_3,
        qwen.QWEN_3_MOE,
        qwen3_5.QWEN_3_5,
        mistral.MISTRAL,
        mistral.MIXTRAL,
        gemma.GEMMA_2,
        gemma.GEMMA_3,
        gemma4.GEMMA_4,
        phi3.PHI_3,
        smollm3.SMOLLM_3,
        olmo2.OLMO_2,
        granite.GRANITE,
        gpt_oss.GPT_OSS,
        nanochat.NANOCHAT,
        # Encoders
        bert.FAMILY,
        distilbert.FAMILY,
        roberta.FAMILY,
        roberta.MULTILINGUAL,
        mpnet.FAMILY,
        modernbert.FAMILY,
        # Pictures and volumes
        resnet.FAMILY,
        vit.FAMILY,
        vit.DINOV2,
        convnext.FAMILY,
        unet3d.FAMILY,
    )
}


def family_of(config: Settings) -> Family:
    return next(each for each in FAMILIES.values() if each.config is type(config))


def families_of(*kinds: str) -> tuple[str, ...]:
    """Their names."""
    return tuple(name for name, each in FAMILIES.items() if each.kind in kinds)
