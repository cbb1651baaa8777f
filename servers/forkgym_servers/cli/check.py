"""`gym check`."""


def check() -> None:
    raise NotImplementedError
