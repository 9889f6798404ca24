"""Capture of a function's kernel launches as a CUDA graph, whose replay has no Python overhead."""

import contextlib
from types import ModuleType
from typing import TYPE_CHECKING

from fieldlens.backends.base import ArrayFunction
from fieldlens.backends.memory import Array

if TYPE_CHECKING:
    from cupy.cuda import Graph

# The first call compiles kernels, plans FFTs and fills caches, none of which can be captured.
_CAPTURE_AT_CALL = 2


class GraphedFunction:
    """Replays ``function`` as a CUDA graph. It requires one calling thread and fixed array shapes.

    A function that reads a value on the host, as an iterative solver does, cannot be captured, and is
    called directly.
    """

    def __init__(self, cupy: ModuleType, function: ArrayFunction) -> None:
        self._cupy = cupy
        self._function = function
        self._call_count = 0
        self._graph: Graph | None = None
        self._inputs: list[Array] = []
        self._outputs: list[Array] = []
        self._graph_resources: list[object] = []

    def __call__(self, arrays: list[Array]) -> list[Array]:
        self._call_count += 1
        if self._call_count == _CAPTURE_AT_CALL:
            self._inputs = [array.copy() for array in arrays]
            # CuPy reports a host read with several exception types. The direct call repeats any other error.
            with contextlib.suppress(Exception):
                self._outputs, self._graph = self._capture_graph()
        if self._graph is None:
            return self._function(arrays)
        for input_buffer, array in zip(self._inputs, arrays, strict=True):
            input_buffer[...] = array
        self._graph.launch()
        return [array.copy() for array in self._outputs]

    def _capture_graph(self) -> tuple[list[Array], "Graph"]:
        """Return the output buffers and the graph that writes to them."""
        cuda = self._cupy.cuda
        # The graph reuses the captured addresses, so it needs a memory pool that nothing else allocates from.
        pool = cuda.MemoryPool()
        with cuda.Stream(non_blocking=True) as stream, cuda.using_allocator(pool.malloc):
            stream.begin_capture()
            try:
                outputs = self._function(self._inputs)
            finally:
                graph = stream.end_capture()
        # It also reuses the work areas of the FFT plans, which CuPy's plan cache could evict.
        fft_plans = [node.plan for _, node in self._cupy.fft.config.get_plan_cache()]
        self._graph_resources = [pool, *fft_plans]
        return outputs, graph
