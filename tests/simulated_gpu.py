"""Stand-ins for the CUDA driver and TensorRT, so that our GPU code can run without a GPU.

They hold us to the rules that the real ones document: nothing happens on a stream until it is
waited for, a captured graph is bound to the shapes and addresses of its capture, a thread needs a
current context, and failure is a return value. Their names are checked against the real bindings
in test_tensorrt.py.
"""

import json
import threading
from types import ModuleType, SimpleNamespace

import numpy as np
import onnx
import onnxruntime as ort
from cuda.bindings import driver as real

OK, OUT_OF_MEMORY = real.CUresult.CUDA_SUCCESS, real.CUresult.CUDA_ERROR_OUT_OF_MEMORY


class Driver:
    CUresult = real.CUresult
    CUstream_flags = real.CUstream_flags
    CUstreamCaptureMode = real.CUstreamCaptureMode

    def __init__(self):
        self.memory, self.streams, self.captures, self.graphs = {}, {}, {}, {}
        self.largest_allocation, self.launches, self.downloaded = float("inf"), 0, 0
        self.thread, self.handles = threading.local(), iter(range(1, 10**9))

    def submit(self, stream, action):
        assert self.thread.context
        self.captures.get(int(stream), self.streams[int(stream)]).append(action)

    def allocate(self, size, kind):
        assert self.thread.context and not self.captures
        if size > self.largest_allocation:
            return OUT_OF_MEMORY, None
        block = np.full(size, 0xFF, np.uint8)
        self.memory[block.ctypes.data] = kind, block
        return OK, block.ctypes.data

    def view(self, address, kind, size):
        assert self.memory[address][0] == kind and size <= len(self.memory[address][1])
        return self.memory[address][1][:size]

    def copy(self, target, source, size, stream):
        self.submit(stream, lambda: np.copyto(self.view(*target, size), self.view(*source, size)))
        return (OK,)

    def cuInit(self, flags):
        return (OK,)

    def cuDeviceGet(self, index):
        return OK, real.CUdevice(index)

    def cuDeviceGetName(self, length, device):
        return OK, b"Simulated\0".ljust(length)

    def cuDeviceTotalMem(self, device):
        return OK, 1 << 34

    def cuDevicePrimaryCtxRetain(self, device):
        return OK, real.CUcontext(1)

    def cuCtxSetCurrent(self, context):
        self.thread.context = int(context)
        return (OK,)

    def cuMemAlloc(self, size):
        return self.allocate(size, "device")

    def cuMemAllocHost(self, size):
        return self.allocate(size, "pinned")

    def cuMemFree(self, address):
        assert self.memory.pop(address)[0] == "device"
        return (OK,)

    def cuMemFreeHost(self, address):
        assert self.memory.pop(address)[0] == "pinned"
        return (OK,)

    def cuStreamCreate(self, flags):
        self.streams[handle := next(self.handles)] = []
        return OK, real.CUstream(handle)

    def cuStreamDestroy(self, stream):
        del self.streams[int(stream)]
        return (OK,)

    def cuMemcpyHtoDAsync(self, device, host, size, stream):
        return self.copy((device, "device"), (host, "pinned"), size, stream)

    def cuMemcpyDtoHAsync(self, host, device, size, stream):
        self.downloaded += size
        return self.copy((host, "pinned"), (device, "device"), size, stream)

    def cuStreamSynchronize(self, stream):
        assert int(stream) not in self.captures
        while self.streams[int(stream)]:
            self.streams[int(stream)].pop(0)()
        return (OK,)

    def cuStreamBeginCapture(self, stream, mode):
        self.captures[int(stream)] = []
        return (OK,)

    def cuStreamEndCapture(self, stream):
        self.graphs[handle := next(self.handles)] = self.captures.pop(int(stream))
        return OK, real.CUgraph(handle)

    def cuGraphInstantiate(self, graph, flags):
        self.graphs[handle := next(self.handles)] = self.graphs[int(graph)]
        return OK, real.CUgraphExec(handle)

    def cuGraphDestroy(self, graph):
        del self.graphs[int(graph)]
        return (OK,)

    def cuGraphExecDestroy(self, graph):
        return self.cuGraphDestroy(graph)

    def cuGraphLaunch(self, graph, stream):
        self.launches += 1
        for action in self.graphs[int(graph)]:
            self.submit(stream, action)
        return (OK,)


def simulated_tensorrt(driver):
    """A module's worth of classes, named as TensorRT's are. ONNX Runtime does the arithmetic."""
    state = SimpleNamespace(builds=[], largest_side=float("inf"))

    class Logger:
        ERROR = 1

        def __init__(self, min_severity):
            pass

    class BuilderFlag:
        TF32 = 1

    class ParserError:
        def desc(self):
            return "not ONNX"

    class OnnxParser:
        num_errors = 0

        def __init__(self, network, logger):
            self._network = network

        def parse(self, model):
            self._network.graph = model
            return True

        def get_error(self, index):
            return ParserError()

    class IOptimizationProfile:
        def set_shape(self, input, min, opt, max):
            self._ranges = getattr(self, "_ranges", {}) | {input: (min, max)}

    class ITimingCache:
        def __init__(self, data):
            self._data = data

        def serialize(self):
            return memoryview(self._data)

    class IBuilderConfig:
        def clear_flag(self, flag):
            pass

        def add_optimization_profile(self, profile):
            self._ranges = profile._ranges

        def create_timing_cache(self, serialized_timing_cache):
            return ITimingCache(serialized_timing_cache)

        def set_timing_cache(self, cache, ignore_mismatch):
            self._timings = cache
            return True

    class Builder:
        def __init__(self, logger):
            pass

        def create_network(self, flags):
            return SimpleNamespace()

        def create_builder_config(self):
            return IBuilderConfig()

        def create_optimization_profile(self):
            return IOptimizationProfile()

        def build_serialized_network(self, network, config):
            inputs = onnx.load_from_string(network.graph).graph.input
            assert config._ranges.keys() == {value.name for value in inputs}
            state.builds.append(config._timings._data)
            config._timings._data += b"timed"
            return memoryview(
                json.dumps([trt.__version__, config._ranges]).encode() + b"\n" + network.graph
            )

    class IExecutionContext:
        def __init__(self, engine):
            self._engine, self._addresses, self._shapes = engine, {}, None
            self._given = {}

        def set_input_shape(self, name, shape):
            smallest, largest = self._engine._ranges[name]
            if not all(a <= n <= b for a, n, b in zip(smallest, shape, largest, strict=True)):
                return False
            self._given[name] = np.zeros(shape, nptype(self._engine._types[name]))
            if self._given.keys() == self._engine._ranges.keys():
                tensors = self._given | self._engine._run(self._given)
                self._shapes = {n: value.shape for n, value in tensors.items()}
            self._has_run = False
            return True

        def get_tensor_shape(self, name):
            return self._shapes[name]

        def set_tensor_address(self, name, memory):
            self._addresses[name] = memory
            return name in self._shapes

        def execute_async_v3(self, stream_handle):
            assert self._has_run or stream_handle not in driver.captures
            self._has_run, shapes, addresses = True, self._shapes, dict(self._addresses)

            def tensor(name, dtype):
                size = int(np.prod(shapes[name])) * np.dtype(dtype).itemsize
                return (
                    driver.view(addresses[name], "device", size).view(dtype).reshape(shapes[name])
                )

            def run():
                assert self._shapes is shapes, "A graph was replayed after its context changed."
                inputs = {name: tensor(name, value.dtype) for name, value in self._given.items()}
                for name, value in self._engine._run(inputs).items():
                    tensor(name, value.dtype)[:] = value

            driver.submit(stream_handle, run)
            return True

    class ICudaEngine:
        def __init__(self, ranges, graph):
            self._ranges, options = ranges, ort.SessionOptions()
            options.intra_op_num_threads = 1
            self._session = ort.InferenceSession(graph, options, ["CPUExecutionProvider"])
            ports = [*(parsed := onnx.load_from_string(graph).graph).input, *parsed.output]
            self._types = {port.name: port.type.tensor_type.elem_type for port in ports}
            self._outputs = [port.name for port in parsed.output]

        def _run(self, inputs):
            return dict(zip(self._outputs, self._session.run(None, inputs), strict=True))

        def create_execution_context(self):
            fits = max(self._ranges["pixels"][1]) <= state.largest_side
            return IExecutionContext(self) if fits else None

        def get_tensor_dtype(self, name):
            return self._types[name]

    class Runtime:
        def __init__(self, logger):
            pass

        def deserialize_cuda_engine(self, serialized_engine):
            header, graph = serialized_engine.split(b"\n", 1)
            version, ranges = json.loads(header)
            return ICudaEngine(ranges, graph) if version == trt.__version__ else None

    def nptype(trt_type):
        return onnx.helper.tensor_dtype_to_np_dtype(trt_type)

    trt = ModuleType("tensorrt")
    classes = {name: value for name, value in locals().items() if isinstance(value, type)}
    vars(trt).update(classes, nptype=nptype, __version__="11.4", _state=state)
    return trt
