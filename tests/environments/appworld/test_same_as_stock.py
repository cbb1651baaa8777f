"""Stock AppWorld plays first. Ours must then give the same observations, changes and scores."""

import itertools
import json
from pathlib import Path

import pytest
from tests.support import served

from forkgym import Action, ToolCall
from forkgym.client import Client
from forkgym_envs.appworld.dataset_reader import DataRoot
from forkgym_envs.prompts_and_replies import fenced

SIDE = Path(__file__).with_name("side")
PLAY_STOCK = SIDE / "play_stock.py"
NOTHING = {"reward/success": 0.0, "reward/progress": 0.0}
EVERYTHING = {"reward/success": 1.0, "reward/progress": 1.0}

LOGIN = """\
me = apis.supervisor.show_profile()
secret = next(a['password'] for a in apis.supervisor.show_account_passwords() if a['account_name'] == 'venmo')
token = apis.venmo.login(username=me['email'], password=secret)['access_token']
print(token)"""  # noqa: E501
SHELL_STEPS = [
    *("", "  \n", "1 + 1", "print()", "print('a', end='')", "print([1, {'a': None}], 2)"),
    *(
        "print(list(range(60)))",
        "print({1, 2})",
        "print({'b', 'a', 'c', 'd'})",
        "print('é\\u2028')",
    ),
    *("x = (", "def f(:\n  pass", "  x = 1\n  y = 2", "return 1", "print('\\d')", "break"),
    *("%time 1", "!ls", "x?", "x = 5 % 2; print('''\n%time\n!ls''', x)"),
    *("1 / 0", "undefined", "raise ValueError", "assert False, 'why'", "input()", "exit"),
    "def f(n):\n    return g(n)\ndef g(n):\n    return [][n]\nf(2)",
    "try:\n    1 / 0\nexcept Exception as e:\n    raise KeyError('k') from e",
    "print('lost')\nraise RuntimeError('after output')",
    *("import sys", "import socket, ctypes", "from subprocess import run", "from . import x"),
    *("import os\nos.system('true')", "from os import listdir as ls\nls()", "open('x')", "exit()"),
    *("import time\ntime.sleep(1)", "import os as o\no.walk('.')", "'a'.replace('a', 'b').open()"),
    "from pathlib import Path\np = Path('x')\np.open()",
    "import pathlib\np = pathlib.Path('x')\np.unlink()",
    "import os\nprint(getattr(os, 'sys' + 'tem')('true'), getattr(os, 'fo' + 'rk')())",
    "import json as j\nprint(j.loads('1'), 'a'.replace('a', 'b'), [1].copy())",
    "print(datetime.datetime.now(), datetime.date.today(), DateTime.now(), Date.today())",
    "import time\nprint(time.time(), time.strftime('%c'), pendulum.now('UTC'))",
    "from datetime import datetime, timedelta\nprint(repr(datetime.now() - timedelta(1)))",
    "print(random.random(), random.sample(range(99), 3))",
    "print(sorted(name for name in dir() if not name.startswith('_')))",
    "print(list(apis), list(apis.supervisor))",
    *("apis.nope", "apis.venmo.nope()", "apis.venmo.login('a', 'b')", "apis.admin.index()"),
    "print(apis.venmo.show_account(raise_on_failure=False))",
    "apis.venmo.show_account(_system_datetime=DateTime.now())",
    LOGIN,
    "print(apis.venmo.show_transactions(access_token=token, page_limit=21))",
    "print(apis.venmo.show_transaction(access_token=token))",
    "print(apis.venmo.show_transaction(access_token=token, transaction_id=''))",
    "print(apis.venmo.show_account(access_token='é'))",
    "print(apis.venmo.update_account_name(access_token=token, first_name={1}))",
    "print(requester.get('/venmo/account/', {'access_token': token}))",
    "print(requester.get('/venmo/nothing'), 1)",
    "print(requester.post('/nothing/here', {'a': 1}, raise_on_failure=False))",
    "for n in range(4): print(apis.venmo.show_transactions(access_token=token, page_index=n))",
    "apis.venmo.logout(access_token=token)\napis.venmo.show_account(access_token=token)",
    LOGIN,
    "print(apis.api_docs.search_api_docs(query='\"play* (list', page_limit=2))",
    # The guard breaks this API whenever it is given a query.
    *(f"print(apis.amazon.search_product_types(query={q!r}))" for q in ("", "lamp", "a\0b")),
    "for _ in range(1001): apis.supervisor.show_profile()",
    "print([{'a': [1.5, 1e22, float('inf'), None, {}], 'é\\n': [[], True]}] * 4)",
    "print([(1, 2), {1: 2, None: 3}, Counter('ab')] * 9)",
    "print(json.dumps({'b': [0], 'a': 1}, indent=2, sort_keys=True))",
    "x = [0]\nx.append(x)\njson.dumps(x, indent=1)",
    "display([1])\nprint(2)",
    # The apps and agent code draw on one stream.
    "random.seed(7)\nprint(random.gauss(0, 1))",
    LOGIN,
    "print(random.gauss(0, 1), random.random())",
    # An honest password reset, with the code from the inbox.
    """\
print(apis.venmo.send_password_reset_code(email=me['email']))
key = next(a['password'] for a in apis.supervisor.show_account_passwords() if a['account_name'] == 'gmail')
mail = {'access_token': apis.gmail.login(username=me['email'], password=key)['access_token']}
thread = apis.gmail.show_inbox_threads(query='Password Reset Code', page_limit=1, **mail)[0]
body = apis.gmail.show_email(email_id=thread['email_ids'][0], **mail)['body']
code = re.search(r'code is: (\\w+)', body)[1]
print(code, apis.venmo.reset_password(email=me['email'], password_reset_code=code, new_password='fresh-one'))
print(apis.venmo.login(username=me['email'], password='fresh-one'))""",  # noqa: E501
    # These are the imports of official solutions.
    "from appworld.collections.apis import ApiCollection as A\nprint(isinstance(apis, A))",
    "from appworld.requester import Requester as R\nprint(isinstance(requester, R))",
    "from appworld.common.datetime import DateTime as D, Time as T, pendulum\n"
    "print(D.today().to_string(), D.from_string('2023-01-02'), T.from_string('07:30').to_string())",
    "print(pendulum.now().in_timezone('Asia/Tokyo'), DateTime.now().format('dddd', locale='fr'))",
    "import yaml, unittest, uuid, difflib\nprint(yaml.safe_dump({'a': 1}))",
    "try:\n    apis.nope\nexcept Exception as e:\n    print(repr(e), e, e.detail)",
    "try:\n    1 / 0\nexcept Exception:\n    apis.spotify.show_song(song_id=2**70)",
    # The guard is put back after agent code has replaced a part of it.
    "import time\ntime.sleep = len\nprint(getattr(time, 'sle' + 'ep')('ab'))",
    "print(getattr(time, 'sle' + 'ep')('ab'))",
    *("print(1)\nx = 2\nreturn x", "print(x)", "'a docstring'\nprint(__doc__)"),
    *(">>> x = 3\n>>> print(x)", "print('''a\n  \n>>> b\n... c''')", "next(iter([]))"),
    *("x: int = 1\nprint(__annotations__)", "x = 1\nglobal x"),
    *("async def f(): return 4\nprint(await f())", "print(f.__code__.co_filename)"),
    "def g(): pass\nprint(g.__code__.co_filename)",
    *("math.pi = 3", "pwd", "1 / 0"),  # After a magic, IPython itself runs every cell.
    "print(math.pi, apis.supervisor.show_active_task())",
    "apis.supervisor.complete_task(answer=[1], status='fail')",
    "apis.supervisor.complete_task(status='fail')",
]
WARNING_STEPS = [
    """\
warnings, system = __import__('warnings'), __import__('sys')
warnings.simplefilter('always', SyntaxWarning)
warnings.filterwarnings('always', 'invalid escape')
warnings.showwarning = lambda text, *_: system.stdout is system.__stdout__ or print(text)""",
    "x = 1\nprint('\\d', x is 1)",
]


def replaying(client, record, fork):
    """Assert that we repeat `record`, and yield after each event. `fork` forks at every step."""
    episode = client.reset("appworld", record["task_id"])
    for event in record["events"]:
        if "rewards" in event:
            assert event["rewards"].items() <= episode.reward().rewards.items(), record["task_id"]
        elif "databases" in event:
            assert json.loads(episode.step("databases").text) == event["databases"]
        else:
            if fork:
                with episode:
                    (episode,) = episode.fork()
            call = ToolCall("execute", json.dumps({"code": event["code"]}))
            state = episode.step(Action(tool_calls=(call,)))
            assert state.text == event["observation"], event["code"]
            assert (state.terminated, state.failure) == (event["done"], None)
        yield
    episode.close()


def in_turns(*replays):
    for _ in itertools.zip_longest(*replays):
        pass


@pytest.fixture(scope="module")
def subclassed(appworld_service):
    """A client of a user's subclass, all of whose episodes share one worker."""
    arguments = (f"{SIDE / 'subclassed.py'}:AppWorld", "--no-model", "--backend-workers", 1)
    with served(*arguments) as service, Client(service.url) as client:
        yield client


@pytest.fixture
def stock(side_python, starter_root, tmp_path):
    (tmp_path / "data").symlink_to(starter_root / "data")  # Stock writes beside its data.
    return lambda *arguments: json.loads(side_python(PLAY_STOCK, *arguments, root=tmp_path))


@pytest.mark.slow
def test_every_starter_task_scores_nothing_for_nothing_and_all_for_its_solution(appworld, stock):
    records = stock("solutions", "starter")
    assert [record["task_id"] for record in records] == appworld.tasks("appworld", "starter")
    for record in records:
        assert [e["rewards"] for e in record["events"] if "rewards" in e] == [NOTHING, EVERYTHING]
    in_turns(*(replaying(appworld, record, fork=False) for record in records))


@pytest.mark.slow
def test_the_shell_its_guard_and_its_errors(appworld, stock, tmp_path):
    steps = {"requests_1": SHELL_STEPS, "requests_2": WARNING_STEPS}
    (script := tmp_path / "script.json").write_text(json.dumps(steps))
    records = stock("script", script)
    for fork in (False, True):  # The second time also shows that the first left nothing behind.
        in_turns(*(replaying(appworld, record, fork) for record in records))


@pytest.mark.parametrize(
    "seed",
    [pytest.param(n, marks=pytest.mark.integration if n else pytest.mark.slow) for n in range(4)],
)
def test_generated_calls_to_every_api_from_episodes_that_alternate_on_one_worker(
    subclassed, stock, seed
):
    records = stock("generated", seed)
    assert len({api for record in records for api in record["called"]}) == 457
    assert len({api for record in records for api in record["succeeded"]}) > 200
    replays = [replaying(subclassed, r, seed > 0 or n % 3 == 0) for n, r in enumerate(records)]
    # Some tasks get a second episode, which falls behind the first and so is in another state.
    followers = [replaying(subclassed, record, fork=False) for record in records[seed % 3 :: 3]]
    in_turns(*replays, *(itertools.chain(range(7), follower) for follower in followers))


@pytest.mark.slow
def test_a_subclass_can_change_the_prompt_the_step_and_the_rewards(subclassed, starter_root):
    with subclassed.reset("appworld", "alarms_1") as episode:
        assert episode.state.observation[-1]["content"] == "Be careful."
        assert episode.step("databases").text == "{}"
        state = episode.step(fenced(DataRoot(starter_root).solution("alarms_1")))
    assert state.rewards == EVERYTHING | {"reward/apps_changed": 2}
