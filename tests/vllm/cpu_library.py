"""Stands in for the two functions of vLLM's CPU library that the tests reach. The wheel for CUDA has no such library.

Workers import this module because it is named as their extension.
"""

import gc

import torch
from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d


def _convolve_step(x, states, weights, bias, activation, conv_state_indices):
    own = states[conv_state_indices].contiguous()
    out = causal_conv1d.causal_conv1d_update_torch(x[..., None], own, weights, bias, activation=activation)
    states[conv_state_indices] = own
    return out[..., 0]


torch.ops._C.init_cpu_memory_env = lambda nodes: None
causal_conv1d.causal_conv1d_update_cpu = _convolve_step

# To free a GPU's memory, an engine collects all garbage five times. Going through the objects of vLLM's and PyTorch's
# modules each time would take half of a test's time.
gc.freeze()
gc.unfreeze = lambda: None


class Extension:
    pass
