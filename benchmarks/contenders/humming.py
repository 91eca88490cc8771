"""Humming's INT4 layer, with groups of 128."""

import torch
from humming.layer import HummingLayer

from benchmarks.case import Layout


def _layer(x, w):
    layer = HummingLayer(*w.T.shape, {"dtype": "int4", "group_size": 128}, torch_dtype=torch.bfloat16).cuda()
    layer.load_from_unquantized(w.T.contiguous())
    layer.transform()
    return {"x": x, "layer": layer}


@Layout(before=_layer)
def dense_int4(x, layer):
    return layer(x)
