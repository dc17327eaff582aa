"""Lets current classes be constructed with release 1's arguments.

These patches run while their classes' modules are being imported, so they import other modules
only when an old argument is seen.
"""

from collections.abc import Callable
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any

from devices.legacy.warning import warn_renamed

Arguments = dict[str, Any]

_LATENT_FIELDS = {"latent_channels": "channels", "latent_scale": "scale", "latent_shift": "shift"}
_OLD_FAMILY_FIELDS = {
    *_LATENT_FIELDS,
    *("size_multiple", "video_vae", "skips_layers", "heads", "size_conditioned", "masks_text"),
    *("naming", "wide_range"),
}


def _translating(
    cls: Any, positional: tuple[str, ...], translate: Callable[[Arguments], None]
) -> Any:
    """Patch a constructor, so that `translate` can rewrite its arguments by name."""
    construct = cls.__init__

    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        if len(args) > len(positional) or kwargs.keys() & set(positional[: len(args)]):
            raise TypeError(f"{cls.__name__}() got too many positional arguments")
        arguments = dict(zip(positional, args, strict=False)) | kwargs
        translate(arguments)
        construct(self, **arguments)

    cls.__init__ = init
    return cls


def _rename(arguments: Arguments, **renames: str) -> None:
    for old, new in renames.items():
        if old in arguments:
            warn_renamed(f"{old}=", new)
            arguments[new] = arguments.pop(old)


def _translate_key_map(arguments: Arguments) -> None:
    _rename(arguments, naming="key_map")
    if isinstance(arguments.get("key_map"), str):
        find = resolve_name("pipelines.legacy.key_maps:key_map_named")
        arguments["key_map"] = find(arguments["key_map"])


def patch_component(cls: Any) -> Any:
    """Accept a key map's name in place of the function."""
    return _translating(cls, ("config", "header", "key_map", "kind"), _translate_key_map)


def _translate_model(arguments: Arguments) -> None:
    if "tokenizer" in arguments:
        warn_renamed("Model(tokenizer=)", "tokenizers")
        path = arguments.pop("tokenizer")
        encoders = arguments["family"].encoders
        names = [each.tokenizer.name for each in encoders if each.tokenizer]
        arguments["tokenizers"] = dict.fromkeys(names[:1], path) if path else {}


def patch_model(cls: Any) -> Any:
    """Accept the path of the one tokenizer."""
    return _translating(cls, (), _translate_model)


def _translate_encoder(arguments: Arguments) -> None:
    if "kind" in arguments or "architecture" not in arguments:
        warn_renamed("Encoder(kind=)", "architecture")
        fields = resolve_name("pipelines.legacy.specs:encoder_fields")
        arguments |= fields(arguments.pop("kind", "clip"), arguments)


def patch_encoder(cls: Any) -> Any:
    """Accept the name of an architecture."""
    return _translating(cls, (), _translate_encoder)


def _translate_family(arguments: Arguments) -> None:
    is_complete = "detect" in arguments
    has_old_video = isinstance(arguments.get("video"), bool)
    if is_complete and not has_old_video and not arguments.keys() & _OLD_FAMILY_FIELDS:
        return
    warn_renamed("Family(...)", "the fields of FamilySpec")
    _translate_key_map(arguments)
    _rename(arguments, wide_range="overflows_fp16")
    resolve_name("pipelines.legacy.specs:complete_family")(arguments)
    changes = {new: arguments.pop(old) for old, new in _LATENT_FIELDS.items() if old in arguments}
    if "size_multiple" in arguments:
        changes["patch_size"] = arguments.pop("size_multiple") // 8
    arguments["latent_format"] = replace(arguments["latent_format"], **changes)


def patch_family(cls: Any) -> Any:
    """Accept the flat facts of release 1."""
    return _translating(cls, (), _translate_family)


def input_spec(masks_text: bool) -> Any:
    """Return the `InputSpec` that release 1's flag stood for."""
    padded = {"context": "context_mask"} if masks_text else {}
    return resolve_name("pipelines.engine.calls:InputSpec")(padded, cost=("latent", "tile"))


def _translate_stage(arguments: Arguments) -> None:
    _rename(arguments, masks_text="inputs", most_values="max_batch_values", aside="side_stream")
    if isinstance(arguments.setdefault("inputs", True), bool):
        arguments["inputs"] = input_spec(arguments["inputs"])


def patch_stage(cls: Any) -> Any:
    """Accept `masks_text` in place of an `InputSpec`."""
    positional = ("name", "device", "run", "inputs", "max_batch_values", "side_stream")
    return _translating(cls, positional, _translate_stage)
