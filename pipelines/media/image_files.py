"""Encodes an image as a file that carries its parameters where A1111 keeps them."""

import io

from PIL import ExifTags, Image, PngImagePlugin

from pipelines.media.strips import map_strips
from pipelines.tasks import OutputOptions

_MAX_JPEG_EXIF_BYTES = 65533  # one segment
_PNG_COMPRESSION = 3  # the default, 6, takes twice as long to save a few percent


def encode_exif(parameters: str) -> bytes:
    """Return EXIF data with the parameters as its user comment, or nothing if there are none."""
    if not parameters:
        return b""
    exif = Image.Exif()
    comment = b"UNICODE\0" + parameters.encode("utf-16-be")
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.UserComment] = comment
    return exif.tobytes()


def parameters_fit(output: OutputOptions) -> bool:
    """Say whether the format has room for the parameters. Only JPEG may not."""
    return output.format != "jpeg" or len(encode_exif(output.parameters)) <= _MAX_JPEG_EXIF_BYTES


def remove_alpha(image: Image.Image, background: str = "white") -> Image.Image:
    """Return an RGBA image composited onto a plain color, and any other as it is."""
    if image.mode != "RGBA":
        return image

    def flatten(strip: Image.Image) -> Image.Image:
        backdrop = Image.new("RGBA", strip.size, background)
        return Image.alpha_composite(backdrop, strip).convert("RGB")

    return map_strips(image, "RGB", flatten)


def encode_image(image: Image.Image, output: OutputOptions) -> bytes:
    """Return a PNG, JPEG or WebP file."""
    file = io.BytesIO()
    if output.format == "png":
        chunks = PngImagePlugin.PngInfo()
        if output.parameters:
            chunks.add_text("parameters", output.parameters)
        image.save(file, "png", pnginfo=chunks, compress_level=_PNG_COMPRESSION)
    else:
        if output.format == "jpeg":
            image = remove_alpha(image)
        image.save(file, output.format, quality=output.quality, exif=encode_exif(output.parameters))
    return file.getvalue()
