"""Writes a picture as a file that carries its parameters where A1111 keeps them."""

import io

from PIL import ExifTags, Image, PngImagePlugin

from pipelines.tasks import OutputOptions

_JPEG_SEGMENT = 65533
_PNG_LEVEL = 3  # the default, 6, takes twice as long to save a few percent


def exif_of(parameters: str) -> bytes:
    if not parameters:
        return b""
    exif = Image.Exif()
    comment = b"UNICODE\0" + parameters.encode("utf-16-be")
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.UserComment] = comment
    return exif.tobytes()


def parameters_fit(output: OutputOptions) -> bool:
    return output.format != "jpeg" or len(exif_of(output.parameters)) <= _JPEG_SEGMENT


def remove_alpha(picture: Image.Image, background: str = "white") -> Image.Image:
    if picture.mode != "RGBA":
        return picture
    return Image.alpha_composite(Image.new("RGBA", picture.size, background), picture).convert(
        "RGB"
    )


def encode_image(picture: Image.Image, output: OutputOptions) -> bytes:
    file = io.BytesIO()
    if output.format == "png":
        chunks = PngImagePlugin.PngInfo()
        if output.parameters:
            chunks.add_text("parameters", output.parameters)
        picture.save(file, "png", pnginfo=chunks, compress_level=_PNG_LEVEL)
    else:
        saved = remove_alpha(picture) if output.format == "jpeg" else picture
        saved.save(file, output.format, quality=output.quality, exif=exif_of(output.parameters))
    return file.getvalue()
