"""A second device for machines without a GPU. Its tensors are in host memory, and follow CUDA's rules.

`install_device()` registers "sim" as torch's PrivateUse1 backend. An operator on it raises if it is given a CPU tensor
or generator that CUDA would refuse, and `numpy()` raises too. Each point at which CUDA would block the host is
appended to `synchronizations`. Branches on `device.type == "cuda"` are not taken.

The registration can't be undone and uses private parts of torch, so do it in a process of its own.
"""

import contextlib
import functools
import traceback
import types

import torch
from torch.utils import backend_registration

IS_SUPPORTED = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")  # From torch 2.10
DEVICE = "sim"
synchronizations = []  # The stack of each, as `file:line` strings

_aten = torch.ops.aten
_CPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_INDEXING_OPERATORS = {"index", "index_put_", "_index_put_impl_"}
_BLOCKING_OPERATORS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2"}
_libraries = []  # A registration lasts as long as its library


def _is_on_device(value):
    return isinstance(value, torch.Tensor) and not value.is_cpu


def _map_values(function, values):
    """Apply `function` to each item of nested lists and tuples. torch's `tree_map` would take most of the time."""
    if isinstance(values, list | tuple):
        return type(values)([_map_values(function, value) for value in values])
    return function(values)


def _alias_host_tensor(device_tensor, host_tensor):
    """Make `device_tensor` a view of the memory of `host_tensor`, which its storage keeps alive."""
    host_storage = host_tensor.untyped_storage()
    device = torch.device(DEVICE, 0)
    storage = torch._C._construct_storage_from_data_pointer(host_storage.data_ptr(), device, host_storage.nbytes())
    storage.host_storage = host_storage
    layout = host_tensor.storage_offset(), host_tensor.shape, host_tensor.stride()
    _aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNELS, device_tensor, storage, *layout)
    return device_tensor


def _view_on_device(host_tensor):
    return _alias_host_tensor(torch._C._acc.create_empty_tensor((0,), host_tensor.dtype), host_tensor)


def _view_on_host(device_tensor):
    layout = device_tensor.storage_offset(), device_tensor.shape, device_tensor.stride()
    return torch.empty(0, dtype=device_tensor.dtype).set_(device_tensor.untyped_storage().host_storage, *layout)


def _check_arguments(name, arguments, flat_values):
    """Raise where CUDA would, and record where it would block."""
    indices = arguments[1] if name in _INDEXING_OPERATORS and _is_on_device(arguments[0]) else []
    has_mask = any(_is_on_device(index) and index.dtype == torch.bool for index in indices)
    if name in _BLOCKING_OPERATORS or has_mask or (name == "copy_" and not _is_on_device(arguments[0])):
        synchronizations.append([f"{frame.f_code.co_filename}:{line}" for frame, line in traceback.walk_stack(None)])
    if name == "copy_":
        return
    for value in flat_values:
        if isinstance(value, torch.Generator):
            raise RuntimeError(f"{name} expected a generator on {DEVICE}, and got one on the CPU")
        if isinstance(value, torch.Tensor) and not _is_on_device(value):
            is_read_only_scalar = value.ndim == 0 and not (name.endswith("_") and value is arguments[0])
            if not is_read_only_scalar and not any(value is index for index in indices):
                raise RuntimeError(f"{name} expected all tensors on the same device, and got {DEVICE} and the CPU")


def _run_on_host(operator, *arguments, **keywords):
    """Run `operator`'s CPU kernel on host views of its arguments."""
    flat_values, views = [], []

    def convert_argument(value):
        flat_values.append(value)
        if isinstance(value, torch.Tensor):
            views.append((value, _view_on_host(value) if _is_on_device(value) else value))
            return views[-1][1]
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def convert_result(result):
        if not isinstance(result, torch.Tensor):
            return result
        for argument, view in views:
            if result is view:  # In place, or through `out=`, which may have resized it
                is_resized = (view.shape, view.stride()) != (argument.shape, argument.stride())
                return _alias_host_tensor(argument, view) if is_resized else argument
        return _view_on_device(result)

    with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView():
        host_arguments = _map_values(convert_argument, arguments)
        host_keywords = {name: _map_values(convert_argument, value) for name, value in keywords.items()}
        _check_arguments(operator._schema.name.removeprefix("aten::"), arguments, flat_values)
        return _map_values(convert_result, operator(*host_arguments, **host_keywords))


def _register_kernels():
    library = torch.library.Library("aten", "IMPL")
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for qualified_name in torch._C._dispatch_get_all_op_names():
        namespace, _, full_name = qualified_name.partition("::")
        name, _, overload = full_name.partition(".")
        if namespace != "aten" or has_kernel(qualified_name, "CompositeImplicitAutograd"):
            continue
        if has_kernel(qualified_name, "CPU") or full_name in ("copy_", "convolution", "convolution_backward"):
            operator = getattr(getattr(_aten, name), overload or "default")
            changes_metadata_only = operator.is_view or name == "set_"
            kernel = operator.redispatch if changes_metadata_only else _run_on_host
            library.impl(
                operator, functools.partial(kernel, _CPU_KERNELS if changes_metadata_only else operator), "PrivateUse1"
            )
    _libraries.append(library)


def _run_with_autocast(operator, *arguments, **keywords):
    dtype = torch.float32 if operator is _aten.layer_norm.default else torch.get_autocast_dtype(DEVICE)
    with torch.autocast(DEVICE, enabled=False):
        return operator(*(value.to(dtype) if torch.is_tensor(value) else value for value in arguments), **keywords)


def _register_autocast():
    """Cast the operators that encoders spend their time in, as CUDA's autocast does."""
    fallbacks, library = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for operator in (_aten.conv2d, _aten.linear, _aten.matmul, _aten.scaled_dot_product_attention, _aten.layer_norm):
        library.impl(operator.default, functools.partial(_run_with_autocast, operator.default), "AutocastPrivateUse1")
    _libraries.extend([fallbacks, library])


def _copy_storage_to_device(host_storage):
    return torch.empty(0, dtype=torch.uint8).set_(host_storage).to(DEVICE).untyped_storage()


def _register_storage_copies():
    """The backend has no allocator, which `copy.deepcopy` and `torch.load` would call."""
    clone = torch.UntypedStorage.clone
    torch.UntypedStorage.clone = lambda storage: (
        _copy_storage_to_device(storage.host_storage) if storage.device.type == DEVICE else clone(storage)
    )
    torch.serialization.register_package(
        0,
        lambda storage: None,
        lambda storage, location: _copy_storage_to_device(storage) if location.startswith(DEVICE) else None,
    )


def install_device():
    """Register the device with torch, once in a process."""
    backend = types.SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        device=lambda index: contextlib.nullcontext(),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        manual_seed_all=lambda seed: None,  # Random operators draw from the CPU's generator
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        _is_in_bad_fork=lambda: False,
    )
    backend_registration._setup_privateuseone_for_python_backend(DEVICE, backend)
    torch.autograd.set_multithreading_enabled(False)
    _register_kernels()
    _register_autocast()
    _register_storage_copies()
