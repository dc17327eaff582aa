"""Errors whose message is meant for the person who chose the file."""


class ModelError(Exception):
    """A model file cannot be used. The message is one line that names the cause."""


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__
