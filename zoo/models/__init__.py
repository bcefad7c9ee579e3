"""The models. A recipe's [model] table names one of them and gives its arguments."""

from zoo.models import unet3d
from zoo.models.base import Settings
from zoo.models.cifar import CifarNet
from zoo.models.decoders import gpt2, llama
from zoo.models.decoders.gpt2 import GPT2, GPT2Config
from zoo.models.decoders.llama import Llama, LlamaConfig, RopeScaling
from zoo.models.encoders import bert, distilbert, modernbert, mpnet, roberta
from zoo.models.encoders.bert import Bert, BertConfig
from zoo.models.family import Family
from zoo.models.images import convnext, resnet, vit
from zoo.models.images.resnet import ResNet, ResNetConfig
from zoo.models.mnist import MnistNet
from zoo.models.unet3d import UNet3D, UNet3DConfig

__all__ = [
    "GPT2",
    "Bert",
    "BertConfig",
    "CifarNet",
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
        gpt2.FAMILY,
        llama.FAMILY,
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
