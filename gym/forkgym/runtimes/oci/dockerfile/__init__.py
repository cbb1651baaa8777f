"""Reads and builds Dockerfiles.

We do not call buildah, because the versions in Debian 12 and Ubuntu 22.04 have no heredocs, and it
would keep a second copy of every layer in a store of its own. Of the parsers on PyPI,
`dockerfile-parse` has no heredocs either, and `dockerfile` loads Go's threads into the service.
"""
