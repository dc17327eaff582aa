"""Where A1111 and ComfyUI keep each kind of file in a models folder."""

from pathlib import Path

from pipelines.checkpoints.file_index import FileIndex

# In lower case.
MODEL_FOLDERS = {
    "models": ("stable-diffusion", "checkpoints", "diffusion_models", "unet", "diffusers"),
    "parts": ("vae", "text_encoder", "text_encoders", "clip", "clip_vision"),
    "loras": ("lora", "loras", "lycoris"),
    "embeddings": ("embeddings",),
    "controlnets": ("controlnet",),
    "decoders": ("vae_approx", "vae-taesd", "taesd"),
    "photomakers": ("photomaker",),
    "upscalers": ("esrgan", "realesrgan", "upscale_models"),
}
_OF_NO_USE = ("vae-approx", "hypernetworks", "codeformer", "gfpgan", "deepbooru", "blip",
              "torch_deepdanbooru", "karlo", "ldsr", "swinir", "scunet", "dat", "hat", "adetailer",
              "configs", "gligen", "style_models", "ipadapter", "insightface", "model_patches",
              "audio_encoders", "controlnetpreprocessor", "lost+found")  # fmt: skip


def models_root(folder: Path) -> Path:
    """People also name the program's own folder."""
    inner = folder / "models"
    held = {each.name.lower() for each in inner.iterdir()} if inner.is_dir() else set()
    return inner if held & set(MODEL_FOLDERS["models"]) else folder


def models_in(root: Path) -> FileIndex:
    """Also whatever lies loose, or in a folder that neither program knows."""
    known = frozenset(name for names in (*MODEL_FOLDERS.values(), _OF_NO_USE) for name in names)
    return FileIndex(
        "--models-dir", (root,), model_folders=((root, MODEL_FOLDERS["models"]),), skipped=known
    )


def folders_for(kind: str, root: Path | None) -> tuple[tuple[Path, tuple[str, ...]], ...]:
    if root is None:
        return ()
    beside = kind == "embeddings" and (root / "Stable-diffusion").is_dir()  # as A1111 has them
    return tuple((each, MODEL_FOLDERS[kind]) for each in [root, *[root.resolve().parent] * beside])
