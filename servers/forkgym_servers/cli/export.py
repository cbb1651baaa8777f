"""`gym export`."""


def export() -> None:
    raise NotImplementedError
