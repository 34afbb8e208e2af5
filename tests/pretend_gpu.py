"""A pytest plugin that gives a CPU-only torch a device with CUDA's rules.

The values live on the CPU. As with CUDA, it is an error to mix devices, to hand a tensor to NumPy,
or to make the host wait under `set_sync_debug_mode("error")`. So is what CUDA would only punish
now and then: using a tensor on another stream than its own, without the event and the
`record_stream` that make that safe. It says nothing about speed, kernels or NCCL.

torch reserves the name "cuda", so our modules are compiled with "pretend" in its place.
"""

import contextlib
import importlib.machinery
import sys
import threading
import weakref

import torch
from torch.utils import _pytree as pytree
from torch.utils import backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing

NAME = "pretend"
aten = torch.ops.aten
# The shape or the Python value of their result depends on the numbers.
READ_BACK = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "is_nonzero"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


class Stream:
    def __init__(self, device=None):
        self.operations = 0
        # For each other stream, how many of its operations this one has waited for.
        self.awaited = {}

    def record_event(self):
        return self, self.operations

    def wait_event(self, event):
        stream, operations = event
        self.awaited[stream] = operations

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())


class Graph:
    """The operations of a capture, which a replay runs again on the same memory."""

    def __init__(self):
        self.operations = []
        # What they overwrote while they were captured. A real capture runs nothing.
        self.overwritten = []

    def replay(self):
        for operation, args, kwargs, result in self.operations:
            with torch.no_grad():
                again = operation(*args, **kwargs)
                for old, new in zip(*map(pytree.tree_leaves, (result, again)), strict=True):
                    if old is not None:
                        old.copy_(new)


class Module(backend_registration._DummyBackendModule):
    """Stands where `torch.cuda` does."""

    Stream = Stream
    CUDAGraph = Graph

    def __init__(self):
        self.capturing = None
        self.default_stream = Stream()
        self.thread = threading.local()
        self.sync_debug_mode = "default"

    def current_stream(self, device=None):
        return getattr(self.thread, "stream", self.default_stream)

    @contextlib.contextmanager
    def stream(self, stream):
        # Whatever came before, such as the upload of the data, has ended by now.
        stream.wait_event(self.default_stream.record_event())
        before, self.thread.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self.thread.stream = before

    @contextlib.contextmanager
    def graph(self, graph, stream, capture_error_mode):
        assert stream is not self.default_stream
        self.capturing = stream, graph
        try:
            with self.stream(stream):
                yield
        finally:
            self.capturing = None
            for tensor, values in reversed(graph.overwritten):
                tensor.data.copy_(values)

    def current_graph(self):
        stream, graph = self.capturing or (None, None)
        return graph if stream is self.current_stream() else None

    def set_sync_debug_mode(self, mode):
        self.sync_debug_mode = mode

    def device(self, device):
        return contextlib.nullcontext()

    def manual_seed(self, seed):
        torch.default_generator.manual_seed(seed)

    def get_rng_state(self, device):
        return torch.get_rng_state()

    def set_rng_state(self, state, device):
        torch.set_rng_state(state)

    def mem_get_info(self, device):
        return 2**34, 2**34

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def is_bf16_supported(self, including_emulation):
        return False


gpu = Module()
pinned_storages = weakref.WeakSet()


class Memory:
    """Which stream last wrote a tensor, and on which others it may be used."""

    def __init__(self):
        # A graph keeps its memory, so that needs no `record_stream`.
        self.streams = {gpu.default_stream if gpu.current_graph() else gpu.current_stream()}
        self.note_write()

    def note_write(self):
        self.writer, self.written_at = gpu.current_stream().record_event()

    def check_use(self, operation):
        stream = gpu.current_stream()
        if stream is not self.writer and stream.awaited.get(self.writer, -1) < self.written_at:
            raise RuntimeError(f"{operation} does not wait for the stream that wrote its input")
        if stream is gpu.default_stream and stream not in self.streams:
            raise RuntimeError(f"{operation} uses another stream's memory without record_stream")


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values, memory=None):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=f"{NAME}:0", **layout
        )
        tensor.on_host, tensor.memory = values, memory or Memory()
        return tensor

    def __repr__(self):
        return f"DeviceTensor({self.on_host})"

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        return torch.nn.Parameter(copy, self.requires_grad) if hasattr(self, "_is_param") else copy

    def record_stream(self, stream):
        self.memory.streams.add(stream)

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return run(operation, *args, **kwargs or {})


def run(operation, *args, **kwargs):
    gpu.current_stream().operations += 1
    tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
    on_device = [tensor for tensor in tensors if isinstance(tensor, DeviceTensor)]
    leaves_device = torch.device(kwargs.get("device") or NAME).type == "cpu"
    if not operation.is_view:
        for tensor in on_device:
            tensor.memory.check_use(operation)
    if (leaves_device or makes_host_wait(operation, args, tensors)) and is_waiting_refused():
        raise RuntimeError(f"{operation} makes the host wait for the device")

    host_args, host_kwargs = pytree.tree_map_only(DeviceTensor, unwrapped, (args, kwargs))
    if "device" in host_kwargs:
        host_kwargs["device"] = "cpu"
    graph = None if operation.is_view else gpu.current_graph()
    if graph and operation._schema.is_mutable:
        written = host_kwargs.get("out", host_args[0])
        graph.overwritten.append((written, written.clone()))
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, True):
        result = operation(*host_args, **host_kwargs)
    if graph:
        graph.operations.append((operation, host_args, host_kwargs, result))
    if leaves_device or result is None:
        return result
    if operation._schema.is_mutable and torch.Tag.inplace_view not in operation.tags:
        written = kwargs["out"] if "out" in kwargs else args[0]
        if isinstance(written, DeviceTensor):
            written.memory.note_write()
        return written
    memory = on_device[0].memory if operation.is_view else None
    result = pytree.tree_map_only(torch.Tensor, lambda each: DeviceTensor(each, memory), result)
    return return_and_correct_aliasing(operation, args, kwargs, result)


def unwrapped(tensor):
    return tensor.on_host


def is_waiting_refused():
    return gpu.sync_debug_mode == "error" or gpu.current_graph() is not None


def makes_host_wait(operation, args, tensors):
    """Raises if the operation mixes devices in a way that CUDA refuses."""
    name = operation.overloadpacket.__name__
    on_host = [tensor for tensor in tensors if not isinstance(tensor, DeviceTensor)]
    if name == "copy_":
        is_upload = on_host and on_host[0] is args[1]
        is_async = is_upload and any(args[2:]) and args[1].untyped_storage() in pinned_storages
        return bool(on_host) and not is_async
    # A single number may come from the host.
    arrays_on_host = [tensor for tensor in on_host if tensor.ndim]
    if name in INDEXING and isinstance(args[0], DeviceTensor):
        has_mask = any(index is not None and index.dtype == torch.bool for index in args[1])
        return has_mask or bool(arrays_on_host)
    if arrays_on_host:
        raise RuntimeError(f"{operation} expected all tensors to be on the same device")
    return name in READ_BACK


def pinned(tensor):
    pinned_storages.add(tensor.untyped_storage())
    return tensor


def add_device():
    backend_registration._setup_privateuseone_for_python_backend(NAME, gpu)
    torch.autograd.set_multithreading_enabled(False)
    kernels = torch.library.Library("aten", "IMPL")
    makers = [aten.empty.memory_format, aten.empty_strided.default, aten.arange.start_step]
    for maker in [*makers, aten.arange.default, aten.arange.start]:
        kernels.impl(maker, lambda *a, maker=maker, **k: run(maker, *a, **k), "PrivateUse1")

    def copy_from(source, target, non_blocking=False):
        return run(aten.copy_.default, target, source, non_blocking)

    kernels.impl("_copy_from", copy_from, "PrivateUse1")
    return kernels


def replace_what_needs_a_driver():
    empty, generator, fork_rng = torch.empty, torch.Generator, torch.random.fork_rng

    def maybe_pinned(*shape, pin_memory=False, **options):
        tensor = empty(*shape, **options)
        return pinned(tensor) if pin_memory else tensor

    class HostGenerator(generator):
        def __new__(cls, device="cpu"):
            return generator()

    def recurrent(forward):
        """cuDNN's layers run as one operation, with all their tensors on the device."""

        def on_host(layer, *inputs):
            weights = dict(layer.named_parameters())
            if not isinstance(inputs[0], DeviceTensor):
                return forward(layer, *inputs)
            if any(torch.is_tensor(each) and each.is_cpu for each in pytree.tree_leaves(inputs)):
                raise RuntimeError("an RNN expected all tensors to be on the same device")
            moved = pytree.tree_map_only(DeviceTensor, ToHost.apply, (weights, inputs))
            outputs = torch.func.functional_call(layer, *moved)
            return pytree.tree_map(ToDevice.apply, outputs)

        return on_host

    torch.empty, torch.Generator = maybe_pinned, HostGenerator
    torch.Tensor.pin_memory = lambda tensor: pinned(tensor.clone())
    torch.random.fork_rng = lambda devices: fork_rng(devices, device_type=NAME)
    for layer in (torch.nn.LSTM, torch.nn.GRU):
        layer.forward = recurrent(layer.forward)


class ToHost(torch.autograd.Function):
    forward = staticmethod(lambda context, tensor: tensor.on_host.clone())
    backward = staticmethod(lambda context, gradient: DeviceTensor(gradient))


class ToDevice(torch.autograd.Function):
    forward = staticmethod(lambda context, tensor: DeviceTensor(tensor.detach()))
    backward = staticmethod(lambda context, gradient: gradient.on_host)


class RenamingLoader(importlib.machinery.SourceFileLoader):
    def get_code(self, name):
        """From the source each time, so that no renamed code is left in `__pycache__`."""
        return self.source_to_code(self.get_source(name).replace("cuda", NAME), self.path)


class RenamingFinder(importlib.machinery.PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if not name.startswith("offline_rl.") and name != "test_gpu":
            return None
        spec = super().find_spec(name, path, target)
        if spec:
            spec.loader = RenamingLoader(name, spec.origin)
        return spec


# The kernels last as long as this object does.
_kernels = add_device()
replace_what_needs_a_driver()
sys.meta_path.insert(0, RenamingFinder)
