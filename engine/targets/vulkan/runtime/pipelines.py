"""Kernels as the driver's pipelines. It compiles them, and has a cache of its own on disk."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_uint64, create_string_buffer
from dataclasses import dataclass
from functools import partial

from engine.base import settings
from engine.runtime.plan import ENTRY
from engine.targets.vulkan.runtime import structures as s
from engine.targets.vulkan.runtime.adapters import COMPUTE_STAGE, Adapter
from engine.targets.vulkan.runtime.queue import Queue

MOVABLE_UNIFORMS = 8  # the type of a descriptor whose offset is given as it is bound
_FULL_SUBGROUPS = 0x2


@dataclass(eq=False)
class Pipeline:
    """It lasts as long as a loaded plan has it."""

    handle: int


class Pipelines:
    """All have one layout: a row of the plan's table, and the number of the first block."""

    def __init__(self, queue: Queue, adapter: Adapter) -> None:
        self._queue, self._adapter, vk = queue, adapter, queue.vk
        row = s.Binding(
            descriptorType=MOVABLE_UNIFORMS, descriptorCount=1, stageFlags=COMPUTE_STAGE
        )
        info = s.SetLayoutInfo(bindingCount=1, pBindings=row)
        self.set_layout = c_uint64(vk.make("CreateDescriptorSetLayout", queue.device, info, None))
        info = s.LayoutInfo(
            setLayoutCount=1,
            pSetLayouts=self.set_layout,
            pushConstantRangeCount=1,
            pPushConstantRanges=s.PushRange(stageFlags=COMPUTE_STAGE, size=4),
        )
        self.layout = vk.make("CreatePipelineLayout", queue.device, info, None)
        self._known: weakref.WeakValueDictionary[bytes, Pipeline] = weakref.WeakValueDictionary()

    def of(self, kernels: Sequence[tuple[bytes, int]]) -> list[Pipeline]:
        """Each is a binary, and the threads of its blocks. New ones are compiled side by side."""
        found = {binary: known for binary, _ in kernels if (known := self._known.get(binary))}
        if missing := {binary: threads for binary, threads in kernels if binary not in found}:
            with ThreadPoolExecutor(settings.threads()) as pool:
                found.update(zip(missing, pool.map(self._compile, missing.items()), strict=True))
            self._known.update(found)
        return [found[binary] for binary, _ in kernels]

    def _compile(self, kernel: tuple[bytes, int]) -> Pipeline:
        (binary, threads), vk, device = kernel, self._queue.vk, self._queue.device
        code = s.ModuleInfo(codeSize=len(binary), pCode=create_string_buffer(binary))
        module, size = vk.make("CreateShaderModule", device, code, None), self._adapter.subgroup
        pinned = s.SubgroupSizeInfo(requiredSubgroupSize=size)
        stage = s.StageInfo(
            pNext=pinned if self._adapter.pins_subgroups else None,
            flags=_FULL_SUBGROUPS if size and not threads % size else 0,
            stage=COMPUTE_STAGE,
            module=module,
            pName=create_string_buffer(ENTRY.encode()),
        )
        try:
            info = s.PipelineInfo(stage=stage, layout=self.layout)
            pipeline = Pipeline(vk.make("CreateComputePipelines", device, 0, 1, info, None))
        finally:
            vk.DestroyShaderModule(device, module, None)
        destroy = partial(vk.DestroyPipeline, device, pipeline.handle, None)
        weakref.finalize(pipeline, self._queue.retire, destroy).atexit = False
        return pipeline
