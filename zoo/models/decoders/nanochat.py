"""nanochat, the model that came of the GPT-2 speedruns (Jordan et al., 2024): norms with no gains,
also on the embedding, the queries and the keys; squared ReLU; and capped logits."""

from dataclasses import dataclass, replace
from typing import ClassVar

import engine.nn.functional as F
from engine import Tensor, nn
from zoo.models.decoders.attention import Positions
from zoo.models.decoders.caches import Cache
from zoo.models.decoders.cuts import Cuts, by_inputs, by_outputs
from zoo.models.decoders.rotary import Rotation
from zoo.models.decoders.transformer import Transformer, capped
from zoo.models.decoders.transformer_config import Layout, Presets, TransformerConfig, Variants
from zoo.models.decoders.transformer_names import hub_names
from zoo.models.family import Family


def _size(layers: int, heads: int, width: int, context: int) -> dict[str, int]:
    shape = {"layers": layers, "heads": heads, "width": width}
    return shape | {"hidden": 4 * width, "context": context}


@dataclass(frozen=True)
class NanoChatConfig(TransformerConfig):
    vocabulary: int = 50304
    layers: int = 12
    heads: int = 6
    width: int = 768
    hidden: int = 8192
    attention_bias: bool = False
    logit_cap: float | None = 15.0

    MODEL_TYPE, ARCHITECTURE = "nanochat", "NanoChatForCausalLM"
    PRESETS: ClassVar[Presets] = {
        "tiny": _size(4, 4, 128, context=256),
        "mini": _size(6, 6, 384, context=256),
        "124m": _size(12, 6, 768, context=1024),
        "355m": _size(24, 8, 1024, context=1024),
    }
    HUB = TransformerConfig.HUB | {"logit_cap": "final_logit_softcapping"}
    VARIANTS: ClassVar[Variants] = {"hidden_act": ("relu2",)}

    def check(self) -> None:
        """transformers turns the queries and keys before their norm, which would undo a gain."""
        if self.rope_scaling and self.rope_scaling.gain != 1:
            raise ValueError("rope_scaling must have an attention_factor of 1 in this family")

    def layout(self, number: int) -> Layout:
        layout, bias = super().layout(number), self.attention_bias
        return replace(layout, query_key_norm="each head", input_bias=bias, output_bias=bias)


class SquaredReLU(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.up = nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def tensor_cuts(self) -> Cuts:
        return by_outputs(self.up) + by_inputs(self.down)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.relu(self.up(x)).square())


class NanoChat(Transformer):
    def initialize(self) -> None:
        """Each block begins by changing nothing, and the head by guessing evenly."""
        for name, parameter in self.named_parameters():
            if name == "embedding.weight":
                nn.init.normal_(parameter, std=self.config.width**-0.5 if self.config.tied else 1)
            elif name.endswith(("bias", "output.weight", "down.weight", "head.weight")):
                nn.init.zeros_(parameter)
            else:
                nn.init.normal_(parameter, std=self.config.width**-0.5)

    def make_norm(self, width: int) -> nn.Module:
        return nn.RMSNorm(width, self.config.norm_epsilon, elementwise_affine=False)

    def make_feed_forward(self, layout: Layout) -> nn.Module:
        return SquaredReLU(self.config.width, layout.hidden)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.norm(self.embedding(tokens))

    def with_rotations(self, positions: Positions, cache: Cache | None) -> Positions:
        """Its features turn the other way."""
        usual = super().with_rotations(positions, cache).rotations
        rotations = {rope: Rotation(cos, -sin) for rope, (cos, sin) in usual.items()}
        return replace(positions, rotations=rotations)

    def logits(self, features: Tensor) -> Tensor:
        return capped(self.head(features), self.config.logit_cap)


_NAMES = hub_names({"feed_forward.up": "mlp.fc1", "feed_forward.down": "mlp.fc2"})
NANOCHAT = Family("NanoChat", ("nanochat",), NanoChatConfig, NanoChat, _NAMES)
