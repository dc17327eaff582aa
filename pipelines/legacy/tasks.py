"""Release 1's `Drawing`, of which a video's task was not an instance."""

from typing import Any

from pipelines.tasks import ImageTask


class _StillImages(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return ImageTask(*args, **kwargs) if cls is Drawing else super().__call__(*args, **kwargs)

    def __instancecheck__(cls, instance: Any) -> bool:
        if cls is not Drawing:
            return super().__instancecheck__(instance)
        return isinstance(instance, ImageTask) and instance.frames is None


class Drawing(ImageTask, metaclass=_StillImages):
    """Makes plain `ImageTask`s, and recognizes those that have no frames."""
