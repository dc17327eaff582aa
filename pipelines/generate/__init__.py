"""The generation loops: images, videos and upscaling."""
