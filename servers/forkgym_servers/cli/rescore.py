"""`gym rescore`."""


def rescore() -> None:
    raise NotImplementedError
