"""Makes tensors on the CPU refuse numpy's arrays, as those on a GPU do."""

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves


class NoHostArrays(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        assert function is not torch.Tensor.__array__, "numpy read a tensor"
        if function not in (torch.as_tensor, torch.tensor):
            given = tree_leaves((arguments, keywords))
            assert not any(isinstance(x, np.ndarray) for x in given), f"{function} read an array"
        return function(*arguments, **keywords or {})
