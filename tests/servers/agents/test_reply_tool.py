"""A command that talks to the user of an environment that has tools."""

import sys

from tests.servers.agents.conftest import in_a_thread
from tests.support import ENVS

HARNESS = """
import json, os, urllib.request
def rpc(method, **params):
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).encode()
    headers = {"x-api-key": os.environ["FORKGYM_API_KEY"], "content-type": "application/json"}
    request = urllib.request.Request(os.environ["FORKGYM_MCP_URL"], body, headers)
    return json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request))
def names():
    return [tool["name"] for tool in rpc("tools/list")["result"]["tools"]]
assert names() == ["hammer", "reply"]
rpc("tools/call", name="hammer")
assert names() == ["hammer", "glue", "reply"]
rpc("tools/call", name="glue")
last = rpc("tools/call", name="reply", arguments={"text": "Done."})
assert last["result"]["_meta"]["forkgym/done"]
"""


def test_the_reply_tool_plays_text_beside_the_environments_tools(tmp_path):
    agents = {"talker": {"command": [sys.executable, "-ISc", HARNESS], "reply_tool": True}}
    env = f"{ENVS / 'changing_tools.py'}:Workshop"
    with in_a_thread(tmp_path, env, agent="talker", agents=agents) as (_, client, _):
        (group,) = client.start_run("workshop", task_ids=["hammer"], group_size=1).groups()
    (rollout,) = group["rollouts"]
    assert (rollout["failure"], rollout["stop_reason"], rollout["reward"]) == (None, "done", 1)
