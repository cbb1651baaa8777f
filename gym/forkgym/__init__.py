"""Agent environments as RL training data.

Side environments import this package without our dependencies, so every name that needs one is
loaded on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from forkgym.backend import Backend, Refused
from forkgym.delegation import Delegation, Subagent, SubagentResult
from forkgym.environment import (
    Action,
    Environment,
    Message,
    ModelReply,
    Observation,
    Rewards,
    Step,
    Task,
    ToolCall,
)
from forkgym.errors import GymError, ModelError, Ungradable
from forkgym.images.parts import image_part
from forkgym.tools.json_schema import ToolError

if TYPE_CHECKING:
    from forkgym.agents.rollout import rollout
    from forkgym.engines.protocol import Engine, Generation, Sampling
    from forkgym.engines.scripted import ScriptedEngine
    from forkgym.formats.user_format import ModelFormat
    from forkgym.runtimes.container.commands import CommandResult, ContainerLimits
    from forkgym.runtimes.container.container import Container
    from forkgym.runtimes.container.image import ContainerImage
    from forkgym.sandboxed_calls_for_graders import Outcome, run_apart, start_apart
    from forkgym.tokens.tokenizer import Tokenizer

__all__ = [
    "Action",
    "Backend",
    "CommandResult",
    "Container",
    "ContainerImage",
    "ContainerLimits",
    "Delegation",
    "Engine",
    "Environment",
    "Generation",
    "GymError",
    "Message",
    "ModelError",
    "ModelFormat",
    "ModelReply",
    "Observation",
    "Outcome",
    "Refused",
    "Rewards",
    "Sampling",
    "ScriptedEngine",
    "Step",
    "Subagent",
    "SubagentResult",
    "Task",
    "Tokenizer",
    "ToolCall",
    "ToolError",
    "Ungradable",
    "image_part",
    "rollout",
    "run_apart",
    "start_apart",
]

_HOMES = {
    "CommandResult": "forkgym.runtimes.container.commands",
    "Container": "forkgym.runtimes.container.container",
    "ContainerImage": "forkgym.runtimes.container.image",
    "ContainerLimits": "forkgym.runtimes.container.commands",
    "Engine": "forkgym.engines.protocol",
    "Generation": "forkgym.engines.protocol",
    "ModelFormat": "forkgym.formats.user_format",
    "Outcome": "forkgym.sandboxed_calls_for_graders",
    "Sampling": "forkgym.engines.protocol",
    "ScriptedEngine": "forkgym.engines.scripted",
    "Tokenizer": "forkgym.tokens.tokenizer",
    "rollout": "forkgym.agents.rollout",
    "run_apart": "forkgym.sandboxed_calls_for_graders",
    "start_apart": "forkgym.sandboxed_calls_for_graders",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'forkgym' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
