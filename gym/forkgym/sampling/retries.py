"""Which failed rollouts are played again, and after how long."""

from forkgym.errors import BadRequest
from forkgym.policy.engine import ContextOverflow
from forkgym.sampling.players import PromptTooLong

RETRY_DELAYS = (0.2, 1.0)
TOO_LONG = (PromptTooLong.code, ContextOverflow.code)
HOPELESS = (BadRequest.code, *TOO_LONG)
