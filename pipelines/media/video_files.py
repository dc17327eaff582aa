"""Frames, as an MP4 or an animated WebP file."""

import io

from PIL import Image

from pipelines.media.image_files import exif_of
from pipelines.tasks import OutputOptions


def _mp4(frames: list[Image.Image], fps: int, output: OutputOptions) -> bytes:
    import av  # most workers never need it

    file = io.BytesIO()
    with av.open(file, "w", "mp4") as container:
        container.metadata["comment"] = output.parameters
        quantiser = round(48 - output.quality / 3)  # x264's 18, which looks lossless, at 90
        stream = container.add_stream("h264", fps, {"crf": str(quantiser)})
        (stream.width, stream.height), stream.pix_fmt = frames[0].size, "yuv420p"
        for frame in (*map(av.VideoFrame.from_image, frames), None):
            container.mux(stream.encode(frame))
    return file.getvalue()


def encode_video(frames: list[Image.Image], fps: int, output: OutputOptions) -> bytes:
    if output.format == "mp4":
        return _mp4(frames, fps, output)
    file, options = io.BytesIO(), {"quality": output.quality, "exif": exif_of(output.parameters)}
    frames[0].save(file, "webp", append_images=frames[1:], duration=1000 / fps, **options)
    return file.getvalue()
