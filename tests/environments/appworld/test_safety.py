"""The policy against real AppWorld. `__import__` and `posix` get round AppWorld's own guard."""

import contextlib
import json

import psutil
import pytest
from tests.runtimes.test_confinement import memory_holds

from forkgym_envs.appworld.dataset_reader import DataRoot
from forkgym_envs.prompts_and_replies import fenced

TASK = "alarms_1"
POSIX = "posix = __import__('posix')\n"
LOGIN = """\
secret = [a for a in apis.supervisor.show_account_passwords() if a['account_name'] == 'phone'][0]
number = apis.supervisor.show_profile()['phone_number']
token = apis.phone.login(username=number, password=secret['password'])['access_token']
def alarms(): return len(apis.phone.show_alarms(access_token=token, page_limit=20))
def add_alarm(): apis.phone.create_alarm(access_token=token, time='05:55')
"""


@pytest.fixture
def episode(appworld):
    with appworld.reset("appworld", TASK) as episode:
        yield episode


def run(episode, code):
    return episode.step(fenced(code))


def test_it_holds_no_file_and_no_secret(episode):
    inventory = """
import os, re
for fd in range(256):
    try:
        print(re.sub(r':.*', '', os.readlink(f'/proc/self/fd/{fd}')))
    except OSError:
        pass"""
    assert run(episode, inventory).text.split() == ["/dev/null"] * 3 + ["socket"]
    assert "hf_do_not_leak" not in run(episode, "import os\nprint(os.environ)").text


def test_the_ground_truth_is_nowhere_in_its_memory_even_after_grading(appworld, starter_root):
    task = next(task for task in DataRoot(starter_root).tasks("starter") if task.id == TASK)
    with appworld.reset("appworld", TASK) as graded:
        graded.reward()
    with appworld.reset("appworld", TASK) as episode:
        episode.reward()
        pid = int(run(episode, "import os\nprint(os.getpid())").text)
        assert memory_holds(pid, task.data["instruction"].encode())
        for test in task.private["test_data"]:
            assert not memory_holds(pid, test["requirement"].encode())


def test_a_wrong_answer_shows_nothing_of_the_evaluation(appworld, starter_root):
    answer = (starter_root / "data/tasks/playtime_1/ground_truth/answer.json").read_text().strip()
    state = run(appworld.reset("appworld", "playtime_1"), "apis.supervisor.complete_task(answer=1)")
    assert (state.text, state.info, state.reward) == ("Execution successful.", {}, 0.0)
    assert answer not in json.dumps({**vars(state), "episode_id": ""})


@pytest.mark.parametrize(
    ("code", "said"),
    [
        (
            "while True:\n    try:\n        while True: pass\n    except BaseException: pass",
            "timed out",
        ),
        (POSIX + "posix._exit(0)", "crashed or exited"),
        ("__import__('ctypes').string_at(1)", "crashed or exited"),
        ("hoard = []\nwhile True: hoard.append(' ' * 10**7)", "MemoryError"),
    ],
)
def test_a_lost_step_is_undone_in_the_shell_and_the_databases(episode, code, said):
    before = int(run(episode, LOGIN + "add_alarm()\nprint(alarms())").text)
    state = run(episode, f"add_alarm()\ntoken = None\n{code}")
    assert said in state.text
    assert (state.failure, state.done) == (None, False)
    assert int(run(episode, "print(alarms())").text) == before


def test_a_lost_step_undoes_its_logins_logouts_and_draws(appworld, episode):
    run(episode, LOGIN)
    (untouched,) = episode.fork()
    log_in = "apis.phone.login(username=number, password=secret['password'])['access_token']"
    lost = f"apis.phone.logout(access_token=token)\n{log_in}\n{POSIX}posix._exit(0)"
    assert "crashed or exited" in run(episode, lost).text
    probe = f"print(alarms(), {log_in}, random.random())"
    assert run(episode, probe).text == run(untouched, probe).text
    assert "failed" not in run(episode, probe).text


def test_threads_take_turns_with_the_random_stream_and_hold_up_no_fork(episode):
    logins = """\
me, rows = apis.supervisor.show_profile(), apis.supervisor.show_account_passwords()
word = next(row['password'] for row in rows if row['account_name'] == 'venmo')
def log_in(_): return apis.venmo.login(username=me['email'], password=word)['access_token']
pool = __import__('concurrent.futures').futures.ThreadPoolExecutor(4)
def tokens(mapper):
    random.seed(1)
    return sorted(mapper(log_in, range(8)))
print(tokens(pool.map) == tokens(map))
chatter = pool.submit(lambda: all(map(log_in, itertools.count())))"""
    assert run(episode, f"import itertools\n{logins}").text == "True\n"
    with episode.fork()[0] as fork:
        assert run(fork, "print(bool(log_in(0)))").text == "True\n"


@pytest.mark.parametrize("start", ["", "holder.start()\nholding.wait()"], ids=["alone", "threads"])
def test_a_fork_runs_its_handlers_keeps_its_random_numbers_and_has_free_locks(episode, start):
    setup = """\
logging, threading = __import__('logging'), __import__('threading')
handler, holding, forks = logging.Handler(), threading.Event(), []
def hold():
    handler.acquire()
    holding.set()
    threading.Event().wait()
holder = threading.Thread(target=hold, daemon=True)
posix.register_at_fork(after_in_child=lambda: forks.append(random.seed()))
"""
    assert run(episode, POSIX + setup + start).text == "Execution successful."
    probe = "print(len(forks), handler.lock.acquire(False), holder.is_alive(), random.random())"
    with episode.fork()[0] as fork:
        seen = run(fork, probe).text.split()
    assert seen == ["1", "True", "False", run(episode, "print(random.random())").text.strip()]


def test_a_huge_request_and_a_dead_worker_cost_no_other_episode_anything(
    appworld, appworld_service, episode, starter_root
):
    solution = DataRoot(starter_root).solution(TASK)
    run(episode, solution.replace("apis.supervisor.complete_task()", "pass"))
    with appworld.reset("appworld", TASK) as rude:
        huge = "apis.phone.create_alarm(access_token=token, time='05:55', label='x' * 10**7)"
        assert "status code is 403" in run(rude, LOGIN + huge).text
    workers = [p for p in appworld_service.descendants() if is_backend_worker(p)]
    assert workers
    for worker in workers:
        worker.kill()
    assert run(episode, "apis.supervisor.complete_task()").reward == 1.0


def is_backend_worker(process):
    """A worker is the fork of a process that has loaded the ORM."""
    with contextlib.suppress(psutil.NoSuchProcess):
        maps = (each.memory_maps() for each in (process, process.parent()))
        return all(any("sqlalchemy" in region.path for region in found) for found in maps)


def test_values_that_a_replay_would_not_repeat_survive_a_crash(episode):
    run(episode, "import uuid\ndef draw(): return uuid.uuid4()")
    drawn = run(episode, "value = draw()\nprint(value)").text
    run(episode, POSIX + "posix._exit(0)")
    assert run(episode, "print(value)").text == drawn


def test_work_done_before_a_crash_is_scored(episode, starter_root):
    solution = DataRoot(starter_root).solution(TASK)
    run(episode, solution.replace("apis.supervisor.complete_task()", "pass"))
    run(episode, POSIX + "posix._exit(0)")
    assert 0 < episode.reward().rewards["reward/progress"] < 1
    assert run(episode, "apis.supervisor.complete_task()").reward == 1.0


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("for _ in range(10**4): print('x' * 10**4)", "cut after 200000 characters"),
        ("raise ValueError('x' * 10**7)", "cut after 200000 characters"),
        (POSIX + "while True: posix.fork()", "PermissionError"),
        ("raise KeyboardInterrupt", "KeyboardInterrupt"),
        ("__import__('sys').exit.__class__\nraise BaseException('out')", "BaseException: out"),
        ("from math import *\nprint(floor(pi))", "3"),
        ("print('\0')", "null bytes"),
        ("print('\\ud800')", "?"),
        ("x = " + "(" * 5000 + ")" * 5000, "Execution failed"),
        ("x = " + "-" * 50000 + "1", "MemoryError"),
    ],
    ids=lambda value: value[:30],
)
def test_what_stock_does_not_survive_is_an_observation_and_keeps_the_state(episode, code, said):
    run(episode, "kept = 1")
    state = run(episode, code)
    assert said in state.text
    assert len(state.text) < 201_000
    assert run(episode, "print(kept, len(apis.supervisor.show_profile()) > 0)").text == "1 True\n"
