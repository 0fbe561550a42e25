"""Host tensors that pass for an accelerator's, and tell when the host would wait for them."""

import torch

_READS = {"item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__float__", "__int__"}


class Far(torch.Tensor):
    is_cpu = False
    waits = 0

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        to_host = name == "copy_" and not isinstance(args[0], Far)
        if name in _READS or (to_host and not (kwargs or {}).get("non_blocking")):
            Far.waits += 1
        if name in ("add_", "copy_") and not isinstance(args[0], Far):  # It stays what it is.
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})
        return super().__torch_function__(function, types, args, kwargs)


def far(value):
    return torch.as_tensor(value).as_subclass(Far)
