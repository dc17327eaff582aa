"""Computes the size that an image is generated at. The front and the workers must agree on it."""

Size = tuple[int, int]  # width, height


def native_size(size: Size, limit: int | None, multiple: int = 8) -> Size:
    """Return the size to generate at: the same shape, with no side above the limit."""
    scale = min(1, limit / max(size)) if limit else 1
    width, height = (max(1, round(side * scale / multiple)) * multiple for side in size)
    return width, height
