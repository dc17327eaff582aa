"""Loads a ControlNet whose weights are stored less those of the UNet that it copies."""

from torch import nn

from devices.quant.tensor import to_dense
from pipelines.errors import AdapterError
from pipelines.specs.component import ComponentSpec
from pipelines.weights.key_maps import tensor_source
from pipelines.weights.state_dict import load_weights
from pipelines.weights.tensor_reader import TensorReader


def load_difference(network: nn.Module, part: ComponentSpec, unet: ComponentSpec) -> nn.Module:
    """Fill an empty ControlNet, adding the UNet's weights in the layers that both have."""
    reader = TensorReader()
    load_weights(network, part, lambda stored: to_dense(reader.read(stored)))
    for name, parameter in network.named_parameters():
        if name.startswith("controlnet_"):
            continue
        base = to_dense(reader.read(unet.header[tensor_source(name, unet).name]))
        if name == "conv_in.weight":  # an inpainting UNet has more inputs, after the latent's
            base = base[:, : parameter.shape[1]]
        if base.numel() != parameter.numel():
            raise AdapterError(f"it is a difference from another UNet: {name!r} does not fit")
        parameter.data = parameter.data + base.reshape(parameter.shape)
    return network
