"""Turns the settings that a caller gives for a run into a request that this service can run."""

from collections.abc import Mapping
from typing import Any

from forkgym.agents.hosted_model import check_needs_no_tokens
from forkgym.engines.hosted_api import HostedModel
from forkgym.environment import overrides
from forkgym.episodes.served_environment_by_name import Environments, environment_named
from forkgym.errors import BadRequest, suggest
from forkgym.run_data.settings import RunRequest
from forkgym_servers.agents.settings import BUILT_IN, function_name
from forkgym_servers.model.served_model import Model
from forkgym_servers.settings import Settings


def run_request(
    given: Mapping[str, Any],
    settings: Settings,
    envs: Environments,
    *,
    model: Model | HostedModel | None,
    has_process_reward: bool,
    has_cluster: bool,
) -> RunRequest:
    """Apply `given` over the service's defaults. Raise if the run needs what the service lacks."""
    request = RunRequest.checked(settings.run_defaults() | dict(given))
    request.adaptive.check_used(given)
    # A run that adapts counts passes, whatever its sampler.
    request.sampling.check_used(given.keys() - {"min_reward"} if request.adaptive.adapts else given)
    request.sampling.complete(has_process_reward=has_process_reward)
    if request.plan.policy != "model" and "teacher" not in given:
        request.plan.teacher = None
    request.check()
    if request.delivery.routes_by_ref and not has_cluster:
        raise BadRequest("routes_by_ref needs a service with --ray. Leave it out.")
    by_ref = has_cluster and request.delivery.routes_by_ref is not False
    request.delivery.routes_by_ref = by_ref and request.sampling.rollout.routed_experts
    plan = request.plan
    if own := _own_agent(request, envs, given.get("agent")):
        plan.agent = own
    elif plan.agent == BUILT_IN or (plan.policy != "model" and "agent" not in given):
        plan.agent = None
    if plan.agent:
        _check_agent(request, [*settings.outside_agents()], model)
    if plan.policy == "model":
        _check_model(request, model)
    if request.adaptive.start_from:
        _check_start_from(request, envs)
    return request


def _check_start_from(request: RunRequest, envs: Environments) -> None:
    """Refuse to start from the middle where there is no trajectory, or nobody to hand it to."""
    played = [environment_named(envs, part.env) for part in request.parts()]
    if request.plan.policy != "model":
        raise BadRequest("The reference policy plays whole solutions. Leave start_from out.")
    if agent := request.plan.agent:
        other = "" if played[0].cls.played_by else f", or choose the agent {BUILT_IN}"
        raise BadRequest(
            f"The outside agent {agent} writes its own conversation, so it cannot be given the "
            f"turns of a prefix. Leave start_from out{other}."
        )
    if game := next((env for env in played if env.players), None):
        raise BadRequest(
            f"{game.name} has players, and no trajectory is good for all of them. Leave start_from "
            "out, or give the game a run of its own."
        )
    solvable = any(overrides(env.cls, "solution") for env in played)
    if request.adaptive.start_from == "reference" and not solvable:
        raise BadRequest(
            f"{played[0].name} has no reference solutions. Give it a solution method, or set "
            "start_from to successes.",
            code="no_solution",
        )


def evaluation_request(
    training: RunRequest, settings: Settings, envs: Environments, model: Model | HostedModel | None
) -> RunRequest | None:
    """Return the request for each evaluation of a run. The service's defaults play no part."""
    if not training.evaluation.eval_every:
        return None
    if isinstance(model, HostedModel):
        raise BadRequest("A hosted model has no versions, which eval_every needs.")
    inherited = training.flat(exclude_unset=True) | {"agent": training.plan.agent}
    if _own_agent(training, envs, None):  # Such an agent belongs to its environment.
        inherited["agent"] = None
    given = training.evaluation.run_settings(inherited, [part.env for part in training.parts()])
    request = RunRequest.checked(given)
    request.sampling.complete(has_process_reward=False)
    request.check()
    request.delivery.routes_by_ref = False
    request.plan.agent = _own_agent(request, envs, None) or request.plan.agent
    if request.plan.agent:
        _check_agent(request, [*settings.outside_agents()], model)
    return request


def _own_agent(request: RunRequest, envs: Environments, chosen: object) -> str | None:
    """Return the agent that the run's environments must be played by, if they name one."""
    played = [environment_named(envs, part.env) for part in request.parts()]
    agents = {env.name: function_name(env.cls.played_by) for env in played}
    for name, agent in agents.items():
        if agent and (len({*agents.values()}) > 1 or chosen not in (None, agent)):
            raise BadRequest(
                f"Only its own agent can play {name}. Leave agent out, and do not mix {name} with "
                "environments that another agent plays."
            )
    return next(iter(agents.values()))


def _check_agent(request: RunRequest, served: list[str], model: Model | HostedModel | None) -> None:
    """Refuse an agent that the service lacks, and whatever only the built-in loop can do."""
    name, group = str(request.plan.agent), request.sampling.group
    if name not in served:
        raise BadRequest(
            f"This service has no agent {name!r:.100}. A request can only choose among the agents "
            f"that the service was started with. {suggest(name, [*served, BUILT_IN])}",
            code="unknown_agent",
        )
    refusals = {
        "the reference policy, which has no model": request.plan.policy != "model",
        "a hosted model, which gives no tokens to record": isinstance(model, HostedModel),
        f"the sampler {group.sampler}, which must drive the loop itself": group.sampler != "linear",
        "gigpo, which needs one reply for each step": group.advantage == "gigpo",
        "compaction or max_context_tokens, since it manages its own context": (
            request.sampling.rollout.compaction or request.sampling.rollout.max_context_tokens
        ),
    }
    for what, applies in refusals.items():
        if applies:
            raise BadRequest(
                f"The outside agent {name} cannot play with {what}. Change that, or choose the "
                f"agent {BUILT_IN}."
            )


def _check_model(request: RunRequest, model: Model | HostedModel | None) -> None:
    if model is None:
        raise BadRequest(
            "This service was started with --no-model. Use the policy 'reference', or start it "
            "with a model.",
            code="no_model",
        )
    if isinstance(model, HostedModel):
        check_needs_no_tokens(request.sampling.flat())
        if request.plan.teacher:
            raise BadRequest("A hosted model gives no tokens, which teacher needs. Leave it out.")
        if request.delivery.max_staleness is not None:
            raise BadRequest("A hosted model has no versions, which max_staleness needs.")
