"""Torch calls install() at the end of its own import, through the entry point that building.py writes."""

import ctypes
import os
import warnings

import torch


def _biased(gates, bias):
    return gates if bias is None else gates + bias


def _gru_cell(inputs, hidden, state, input_bias=None, hidden_bias=None):
    inputs, hidden = _biased(inputs, input_bias).chunk(3, 1), _biased(hidden, hidden_bias).chunk(3, 1)
    new = (inputs[2] + (inputs[0] + hidden[0]).sigmoid() * hidden[2]).tanh()
    return new + (inputs[1] + hidden[1]).sigmoid() * (state - new), state.new_empty(0)


def _lstm_cell(inputs, hidden, cell, input_bias=None, hidden_bias=None):
    enter, keep, new, leave = (_biased(inputs, input_bias) + _biased(hidden, hidden_bias)).chunk(4, 1)
    cell = keep.sigmoid() * cell + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


_WITHOUT_CPU_KERNEL = {
    "_thnn_fused_gru_cell": _gru_cell,
    "_thnn_fused_lstm_cell": _lstm_cell,
    **{
        f"_use_{maker}_ctc_loss{overload}": lambda *_: False
        for maker in ("cudnn", "miopen")
        for overload in ("", ".Tensor")
    },
}
_library = torch.library.Library("aten", "IMPL")


def _install_kernels():
    if os.environ.get("STAND_IN_COUNT") == "1":
        return
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        ctypes.CDLL(os.path.join(os.path.dirname(__file__), "libkernels.so")).stand_in_install_kernels()
        for name, kernel in _WITHOUT_CPU_KERNEL.items():
            _library.impl(name, kernel, "AutogradCUDA")


def install():
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.cuda._lazy_call(_install_kernels)
