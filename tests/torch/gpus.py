"""The worker's GPU, real or simulated. Both count how often the host waits for it."""

import warnings
import weakref
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from embedshard.torch import staging

aten = torch.ops.aten
CPU, META = torch.device("cpu"), torch.device("meta")
# The host must learn a value, or the size of a result, from these operations.
_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class RealGpu(ExitStack):
    def __init__(self, name):
        super().__init__()
        self.device = torch.device(name)

    @contextmanager
    def counting(self):
        """Yields a list, which after the block has an entry for each wait."""
        waits = []
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield waits
            finally:
                torch.cuda.set_sync_debug_mode("default")
        waits += [str(x) for x in caught if "called a synchronizing" in str(x.message)]

    def keep_busy(self):
        """Make the copies that are queued next run late."""
        with torch.cuda.device(self.device):
            torch.cuda._sleep(50_000_000)


class SimulatedGpu(TorchDispatchMode):
    """Makes the "meta" device behave like CUDA, with its tensors' values in hidden host memory.

    Operations run on the CPU, and refuse a mix of devices. A copy waits unless it is non-blocking and its host memory
    is pinned. Then it ends as late as CUDA allows: a download holds garbage until the next wait, and an upload's
    source must stay unchanged until then.
    """

    device = META

    def __init__(self):
        super().__init__()
        self.copies = []  # "up" or "down", and the shape
        self.host_copies = []  # the shapes that were copied into pinned memory
        self._waits, self._queued = [], []
        self._memory = weakref.WeakKeyDictionary()  # the host storage for each meta storage
        self._pinned = weakref.WeakSet()

    def __enter__(self):
        with ExitStack() as stack:
            stream = SimpleNamespace(synchronize=lambda: self._wait("synchronize"))
            stack.enter_context(mock.patch.object(torch.cuda, "current_stream", lambda _: stream))
            stack.enter_context(mock.patch.object(staging, "GPU_TYPES", ("meta",)))
            for name in ("tensor", "as_tensor"):  # for "meta", they drop their data without any operation
                stack.enter_context(mock.patch.object(torch, name, _by_way_of_the_host(getattr(torch, name))))
            # `module.to` can then move a parameter in place, as it does to CUDA.
            library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
            with warnings.catch_warnings(action="ignore"):
                library.impl(
                    "_has_compatible_shallow_copy_type", lambda *_: True, "CompositeImplicitAutograd"
                )
            self._patches = stack.pop_all()
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        with self._patches:
            self._wait("end")

    @contextmanager
    def counting(self):
        self._waits = []
        yield self._waits
        self._waits = []

    def keep_busy(self):
        """It always is."""

    def _wait(self, cause):
        self._waits.append(cause)
        queued, self._queued = self._queued, []
        for finish in queued:
            finish()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options = dict(options or {})
        if options.pop("pin_memory", None):
            result = operation(*arguments, **options)
            self._pinned.add(result.untyped_storage())
            return result
        tensors = [x for x in tree_leaves((arguments, options)) if isinstance(x, torch.Tensor)]
        if options.get("device") != META and not any(x.is_meta for x in tensors):
            if operation is aten.copy_.default and arguments[0].untyped_storage() in self._pinned:
                self.host_copies.append(tuple(arguments[0].shape))
            return operation(*arguments, **options)

        target = options.get("device") or META
        if "device" in options:
            options["device"] = CPU
        if operation is aten._to_copy.default and arguments[0].device != target:
            return self._cross(arguments[0], target, options.pop("non_blocking", False), options)
        self._check(operation, tensors)
        storages = {self._on_host(x).untyped_storage(): x.untyped_storage() for x in tensors if x.is_meta}
        given, options = tree_map_only(torch.Tensor, self._on_host, (arguments, options))
        result = operation(*given, **options)
        if target == CPU:
            return result
        if given and result is given[0]:
            return arguments[0]
        return tree_map_only(torch.Tensor, lambda x: self._on_device(x, storages), result)

    def _check(self, operation, tensors):
        on_host = [x for x in tensors if not x.is_meta and x.ndim]
        if operation.overloadpacket in _INDEXING:
            waits = on_host or any(x.dtype is torch.bool for x in tensors[1:])
        elif operation is aten.copy_.default:
            waits = not all(x.is_meta for x in tensors)
        else:
            assert not on_host, f"{operation} got tensors on two devices"
            waits = _WAITING_TAGS.intersection(operation.tags)
        if waits:
            self._wait(str(operation))

    def _cross(self, source, target, non_blocking, options):
        self.copies.append(("up" if target == META else "down", tuple(source.shape)))
        copy = aten._to_copy(self._on_host(source), **options)
        if not non_blocking or (target == META and source.untyped_storage() not in self._pinned):
            self._wait(f"blocking copy {self.copies[-1]}")
        elif target == META:
            watched = _bytes_of(source)
            self._queued.append(partial(_assert_unchanged, watched, watched.copy()))
        else:
            late = _bytes_of(copy)
            self._queued.append(partial(np.copyto, late, late.copy()))
            late[...] = 0xFF
            self._pinned.add(copy.untyped_storage())
        return self._on_device(copy, {}) if target == META else copy

    def _on_host(self, tensor):
        return _view(self._memory[tensor.untyped_storage()], tensor) if tensor.is_meta else tensor

    def _on_device(self, tensor, storages):
        own = tensor.untyped_storage()
        if own not in storages:
            storages[own] = torch.UntypedStorage(own.nbytes(), device=META)
            self._memory[storages[own]] = own
        return _view(storages[own], tensor)


def _view(storage, like):
    empty = torch.empty(0, dtype=like.dtype, device=storage.device)
    return empty.set_(storage, like.storage_offset(), like.shape, like.stride())


def _bytes_of(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()


def _assert_unchanged(source, sent):
    assert (source == sent).all(), "pinned memory was written while its upload was under way"


def _by_way_of_the_host(create):
    def created(data, *arguments, device=None, **options):
        if device is None or isinstance(data, torch.Tensor):
            return create(data, *arguments, device=device, **options)
        return create(data, *arguments, device="cpu", **options).to(device)

    return created
