"""Lets the service act as a NeMo Gym agent, or as a resources server for NeMo Gym's agents.

NeMo Gym's addresses cannot have a path, so these routes are at the root.
"""

from fastapi import FastAPI

from forkgym_servers.compat.nemo import agent, dataset_rows, gymnasium_server, metrics, tool_server
from forkgym_servers.compat.nemo.episode_results import Results


def install(app: FastAPI) -> None:
    app.state.nemo_results = results = Results()
    app.state.nemo_has_run = False
    for routes in (agent, gymnasium_server, tool_server, metrics, dataset_rows):
        app.include_router(routes.router, tags=["nemo"])
    app.add_middleware(tool_server.ToolSessions, service=app.state.service, results=results)
