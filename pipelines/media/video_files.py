"""Encodes frames as an MP4 or an animated WebP file."""

import io

from PIL import Image

from pipelines.media.image_files import encode_exif
from pipelines.tasks import OutputOptions


def _encode_mp4(frames: list[Image.Image], fps: int, output: OutputOptions) -> bytes:
    import av  # most workers never need it

    file = io.BytesIO()
    with av.open(file, "w", "mp4") as container:
        container.metadata["comment"] = output.parameters
        crf = round(48 - output.quality / 3)  # quality 90 gives x264's 18, which looks lossless
        stream = container.add_stream("h264", fps, {"crf": str(crf)})
        stream.width, stream.height = frames[0].size
        stream.pix_fmt = "yuv420p"
        for frame in map(av.VideoFrame.from_image, frames):
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))  # flushes the encoder
    return file.getvalue()


def _encode_webp(frames: list[Image.Image], fps: int, output: OutputOptions) -> bytes:
    file = io.BytesIO()
    frames[0].save(
        file,
        "webp",
        append_images=frames[1:],
        duration=1000 / fps,
        quality=output.quality,
        exif=encode_exif(output.parameters),
    )
    return file.getvalue()


def encode_video(frames: list[Image.Image], fps: int, output: OutputOptions) -> bytes:
    """Return a video file that carries its parameters."""
    encode = _encode_mp4 if output.format == "mp4" else _encode_webp
    return encode(frames, fps, output)
