"""Imports tau2-bench from the user's clone, and adapts it to running offline in forks."""

from __future__ import annotations

import itertools
import os
import sys
import uuid
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from forkgym import GymError


def import_tau2(checkout: Path) -> None:
    """Import the package. Only then can `domain.py` and `grading.py` be imported."""
    if "tau2" in sys.modules:
        return
    os.environ["TAU2_DATA_DIR"] = str(checkout / "data")
    # The package imports LiteLLM, which would download a price list. Nothing here calls it.
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
    sys.path.insert(0, str(checkout / "src"))
    warnings.filterwarnings("ignore", "Pydantic serializer warnings")  # Odd arguments cause these.
    try:
        from loguru import logger

        logger.remove()  # It would log every tool call.
        from tau2.domains.telecom import tools as telecom_tools
    except ImportError as error:
        raise GymError(
            f"{sys.executable} cannot import tau2-bench ({error}). Install it in {checkout} as "
            "its README says."
        ) from None
    _make_bill_ids_repeat(telecom_tools)


def _make_bill_ids_repeat(tools: Any) -> None:
    """Count the ids of telecom's new bills, which are random, so that a replay finds the same."""
    numbers = itertools.count()
    tools.uuid = SimpleNamespace(uuid4=lambda: uuid.uuid5(uuid.NAMESPACE_OID, str(next(numbers))))
