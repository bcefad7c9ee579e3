"""A run's adapters, with those of the runs that it went on from, as one adapter of their base.

A LoRA run that starts from another's adapters has them merged into its frozen weights. It notes
their checksum, by which its export knows that they are still the ones that it began with. If it
has quantized that sum, no one adapter of the base stands for both.
"""

import logging
from dataclasses import replace

from engine import nn
from zoo import hub, lora
from zoo.base.errors import ZooError
from zoo.files.tensor_file import read_header
from zoo.hub.adapters import MAX_DEPTH, weights_file
from zoo.hub.cards import Lineage
from zoo.loading import find_for_export, load_for_export
from zoo.loading.lineage import lineage_of
from zoo.loading.runs import load_adapters, run_weights
from zoo.runs import checkpoint
from zoo.runs.checksum import checksum_of
from zoo.runs.folder import RunFolder

log = logging.getLogger(__name__)

MERGED_KEY = "merged_adapters"  # in the note of a run's frozen weights


def has_adapters(source: RunFolder) -> bool:
    is_run = source.config.exists()
    return hub.holds_adapter(source.path) or (
        is_run and source.read_config().finetune.lora_rank > 0
    )


def adapters_checksum(source: RunFolder) -> str | None:
    if not has_adapters(source):
        return None
    is_peft = hub.holds_adapter(source.path)
    return checksum_of(weights_file(source.path) if is_peft else run_weights(source)[0])


def load_stacked(source: RunFolder) -> tuple[nn.Module, Lineage, RunFolder]:
    """The adapted model, what it adapts, and the first of the runs or adapters that it joins."""
    model, lineage = _load(source), lineage_of(source)
    for _ in range(MAX_DEPTH):
        if not (earlier := _earlier(source)):
            break
        if lineage.packing:
            log.warning(
                f"{source.path} quantized the weights with the adapters of {earlier.path} in them. "
                "So this adapts that model, and needs it. Without --adapter, the export is whole."
            )
            break
        if not lora.stack(model, _load(earlier)):
            break
        log.info(f"The adapter includes that of {earlier.path}, which the run began with.")
        source, first = earlier, lineage_of(earlier)
        lineage = replace(
            first, training=lineage.training, results=lineage.results, data_sets=lineage.data_sets
        )
    return model, lineage, source


def _load(source: RunFolder) -> nn.Module:
    if hub.holds_adapter(source.path):
        return load_for_export(source, None, merge=False)
    return load_adapters(source, source.read_config())


def _earlier(run: RunFolder) -> RunFolder | None:
    """The adapters that were merged into its frozen weights, if they are still to be had."""
    if not (run.config.exists() and run.base.exists()):
        return None
    if not (noted := checkpoint.read_note(run.base, read_header(run.base)[1]).get(MERGED_KEY)):
        return None
    name = run.read_config().finetune.source
    try:
        if adapters_checksum(earlier := find_for_export(name)) == noted:
            return earlier
        fault = "it has changed since"
    except ZooError as error:
        fault = str(error)
    raise ZooError(
        f"{run.path} went on from the adapters of {name}, and its own are of no use without "
        f"those: {fault.rstrip('.')}. Leave out --adapter, to export the whole model."
    )
