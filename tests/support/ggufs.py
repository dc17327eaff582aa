"""Writes GGUF files the ways that other programs do, with the `gguf` package."""

import gguf
import numpy as np
import torch

from pipelines.convert.writer import encode


def write_gguf(path, tensors, kind, maker="comfy", fields=lambda writer: None):
    """Returns what the `gguf` package reads back, which is what must be computed with."""
    writer, meant = gguf.GGUFWriter(path, "test"), {}
    fields(writer)
    for name, tensor in tensors.items():
        values, stored_as = tensor.float(), gguf.GGMLQuantizationType[kind]
        if (
            maker == "comfy"
            and values.ndim > 1
            and values.shape[-1] % 256
            and not values.numel() % 256
        ):
            writer.add_array(f"comfy.gguf.orig_shape.{name}", list(values.shape))
            values = values.reshape(-1, 256)
        while maker == "sd.cpp" and values.ndim > 1 and (len(values) == 1 or values.ndim > 4):
            values = values.flatten(0, 1)
        # stable-diffusion.cpp quantises norms too.
        matrix = values.ndim > 1 or (maker == "sd.cpp" and name.endswith("weight"))
        if not matrix or values.shape[-1] % gguf.GGML_QUANT_SIZES[stored_as][0]:
            stored_as = gguf.GGMLQuantizationType.F16
        data = encode(values.contiguous(), stored_as.name).numpy().reshape(*values.shape[:-1], -1)
        writer.add_tensor(name, data, raw_dtype=stored_as)
        decoded = np.array(gguf.dequantize(data, stored_as), np.float32)
        meant[name] = torch.from_numpy(decoded).reshape(tensor.shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return meant


def llama_cpp_names(tensors, architecture):
    """By the `gguf` package's own table. Tensors that it does not know are dropped."""
    table = gguf.get_tensor_name_map(architecture, 64)
    named = {table.get_name(k, (".weight", ".bias")): v for k, v in sorted(tensors.items())}
    return {name: tensor for name, tensor in named.items() if name}
