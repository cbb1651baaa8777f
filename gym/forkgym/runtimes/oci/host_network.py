"""Lets a build reach the package servers as the host does, and keeps that out of the layers."""

from __future__ import annotations

import os
from pathlib import Path

PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "ALL_PROXY", "NO_PROXY")
PASSED_ON = (
    *PROXIES,
    *map(str.lower, PROXIES),
    *("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_TRUSTED_HOST", "NPM_CONFIG_REGISTRY"),
    *("UV_DEFAULT_INDEX", "UV_INDEX", "UV_PYTHON_INSTALL_MIRROR", "UV_PYTHON_DOWNLOADS_JSON_URL"),
)
CERTIFICATE_VARIABLES = (
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "PIP_CERT"),
    *("GIT_SSL_CAINFO", "NODE_EXTRA_CA_CERTS"),
)


def host_mirrors() -> dict[str, str]:
    """Return the host's variables that name proxies and package servers."""
    variables = {name: os.environ[name] for name in PASSED_ON if name in os.environ}
    if "PIP_INDEX_URL" in variables:
        variables.setdefault("UV_DEFAULT_INDEX", variables["PIP_INDEX_URL"])
    return variables


def host_certificates() -> Path | None:
    """Return the file of certificate authorities that the host has chosen, if it has."""
    bundle = Path(os.environ.get("SSL_CERT_FILE", ""))
    return bundle if bundle.is_file() else None
