"""The generator of the `starter` split: our own tasks on AppWorld's apps, with no download.

It runs in AppWorld's side environment, so it imports nothing from forkgym. Start at `build`.
"""
