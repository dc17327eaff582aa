"""Converts between tensors, Pillow images and image or video files."""
