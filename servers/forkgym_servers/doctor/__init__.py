"""Holds the checks of `gym doctor`. Each area has a module, and `runner` lists them in order."""
