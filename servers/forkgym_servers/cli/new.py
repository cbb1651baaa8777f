"""`gym new`."""


def new() -> None:
    raise NotImplementedError
