"""timm's config.json: the name of an architecture, the arguments that differ from that one's, and
how pictures are prepared."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from zoo.base.errors import suggest
from zoo.models.images.interface import TIMM_PICTURE, ImageSettings
from zoo.models.settings import (
    as_table,
    read_labels,
    read_settings,
    refuse_variants,
    write_settings,
)

_ROUNDS_DOWN = "crop_rounds_down"  # Ours, since timm has no such mode.


@dataclass(frozen=True)
class TimmClass:
    """One of timm's model classes. Arguments have timm's names, and JSON's types."""

    defaults: Mapping[str, Any]  # of each argument that is honoured
    architectures: Mapping[str, Mapping[str, Any]]  # what each changes
    first_layer: str
    last_layer: str
    variants: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)  # the other arguments
    of_the_name: tuple[str, ...] = ()  # those that model_args cannot change

    def read(self, table: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Every argument, and the settings that all image models have."""
        if (name := str(table["architecture"])) not in self.architectures:
            raise ValueError(
                f"architecture is {reprlib.repr(name)}, which is not supported. "
                + suggest(name[:100], self.architectures).rstrip(".")
            )
        given = {
            key: each for key, each in as_table(table, "model_args").items() if each is not None
        }
        variants = {"in_chans": (3,), **self.variants}
        for part in (table, given):
            refuse_variants(part, variants)
        free = self.defaults.keys() - self.of_the_name
        if unknown := given.keys() - {*free, *variants, "num_classes"}:
            raise ValueError(f"model_args has {reprlib.repr(min(unknown))}, which is not supported")
        arguments = {**self.defaults, **self.architectures[name], **given}
        picture = as_table(table, "pretrained_cfg") or table  # Older files have no such part.
        classes = read_settings({**picture, **table, **given}, {"classes": "num_classes"})
        return arguments, classes | _read_picture(table, picture)

    def write(self, config: ImageSettings, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """As the nearest architecture, and what differs from that."""
        differences = {
            name: {
                key: value
                for key, value in arguments.items()
                if value != changes.get(key, self.defaults[key])
            }
            for name, changes in self.architectures.items()
        }
        fitting = (name for name, each in differences.items() if not each.keys() & self.of_the_name)
        name = min(fitting, key=lambda name: len(differences[name]))
        return {
            "architecture": name,
            "num_classes": config.classes,
            **({"model_args": differences[name]} if differences[name] else {}),
            **({"label_names": config.labels} if config.labels else {}),
            **({_ROUNDS_DOWN: True} if config.crop_mode == "center_down" else {}),
            "pretrained_cfg": {
                "input_size": [3, config.image_size, config.image_size],
                **write_settings(config, TIMM_PICTURE),
                "crop_mode": config.timm_crop_mode,
                "num_classes": config.classes,
                "first_conv": self.first_layer,
                "classifier": self.last_layer,
            },
        }


def _read_picture(table: Mapping[str, Any], picture: Mapping[str, Any]) -> dict[str, Any]:
    refuse_variants(picture, {"label_offset": (0,)})
    names = table.get("label_names") or picture.get("label_names") or picture.get("labels")
    shape = picture.get("input_size", [3, 224, 224])
    if not (isinstance(shape, list) and len(shape) == 3 and shape == [3, shape[1], shape[1]]):
        raise ValueError(f"input_size must be [3, N, N], not {reprlib.repr(shape)}")
    return {
        "crop_mode": "center",
        **read_settings(picture, TIMM_PICTURE | {"crop_mode": "crop_mode"}),
        **({"crop_mode": "center_down"} if table.get(_ROUNDS_DOWN) else {}),
        "labels": read_labels(names, "label_names"),
        "image_size": shape[1],
    }
