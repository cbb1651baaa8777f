"""Gives environments container images, from registries, archives and Dockerfiles."""

from forkgym.runtimes.container.image import ContainerImage
from forkgym.runtimes.oci.offline.mirror import OfflinePackages
from forkgym.runtimes.oci.store import ImageStore, check_dockerfile

__all__ = ["ContainerImage", "ImageStore", "OfflinePackages", "check_dockerfile"]
