"""A sandbox calls its backend, and can neither touch a world nor harm another episode."""

import ast
import asyncio
import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pluggy
import psutil
import pytest
from tests.runtimes.test_fork_server import kill
from tests.runtimes.test_recovery import CHANNEL
from tests.support import ENVS, eventually, listed, read_groups, run_gym, running, served

from forkgym import Action
from forkgym.client import Client
from forkgym.episodes.environment_discovery import find
from forkgym.errors import BadRequest
from forkgym.runtimes.forkserver.warm_processes import SANDBOX_BATCH
from forkgym.runtimes.registry import runtime_for
from forkgym.runtimes.settings import RuntimeSettings
from forkgym.runtimes.time_limits import fair_timeout

LEDGER = ENVS / "ledger.py"
WIN = "call('note', 'gold-a-91b7')"
LIMIT = 0.4
BOTH_RECOVERIES = pytest.mark.parametrize("env", ["ledger", "replayed"])


@pytest.fixture(scope="module")
def service():
    envs = [f"{LEDGER}:{name}" for name in ("Ledger", "Replayed", "Adjusted")]
    flags = ("--no-model", "--backend-workers", 1, "--require-sandbox")
    with served(*envs, *flags) as service:
        yield service


@pytest.fixture
def gym(service):
    with Client(service.url) as client:
        yield client


@pytest.fixture(scope="module")
def strict():
    limits = ("--code-timeout", LIMIT, "--grade-timeout", LIMIT, "--backend-workers", 1)
    with (
        served(f"{LEDGER}:Ledger", "--no-model", *limits) as service,
        Client(service.url) as client,
    ):
        yield client


def value(episode, code):
    state = episode.step(code)
    assert not state.failure and not state.info, state
    return ast.literal_eval(state.text)


def notes(episode):
    return value(episode, "call('notes')")[1:]


def test_the_backend_grades_and_ends_the_episode(gym):
    episode = gym.reset("ledger", "a")
    assert (episode.state.text, episode.reward().reward) == ("['a']", 0.0)
    episode.step(WIN)
    assert (episode.reward().reward, notes(episode)) == (1.0, ["gold-a-91b7"])
    final = episode.step("call('finish')")
    assert (final.terminated, final.reward, final.incidents) == (True, 1.0, {})


def test_the_environments_grade_adjusts_the_backends(gym):
    episode = gym.reset("adjusted", "a")
    episode.step(WIN)
    assert episode.close().reward == 1.25


def test_episodes_and_forks_that_share_a_worker_never_see_each_other(gym):
    rng = random.Random(0)
    plays = [(gym.reset("replayed", task), [task]) for task in "aab"]
    for turn in range(120):
        episode, expected = rng.choice(plays)
        match rng.choice(["note"] * 6 + ["refuse", "grade", "fork", "crash"]):
            case "note":
                expected.append(str(turn))
                assert value(episode, f"call('note', '{turn}')") == len(expected) - 1
            case "refuse":
                episode.step("call('note', 'refused', True)")
            case "grade":
                episode.reward()
            case "fork":
                plays.append((episode.fork()[0], list(expected)))
            case "crash":
                episode.step("call('note', 'lost'), os._exit(0)")
    for episode, expected in plays:
        assert value(episode, "call('notes')") == expected
        episode.close()


def test_a_worlds_keys_keep_their_order_in_whichever_worker_gets_it(gym):
    rng, expected, episode = random.Random(0), {"count": 0, "draws": 0}, gym.reset("replayed", "a")
    for _ in range(6):
        calls = [(rng.choice(["keep", "keep", "drop"]), rng.choice("abcdefgh")) for _ in range(25)]
        for function, key in calls:
            expected.setdefault(key) if function == "keep" else expected.pop(key, None)
        code = f"[call(f, k, *['x', 999] * (f == 'keep')) for f, k in {calls}]\ncall('drop', '')"
        (twin,) = episode.fork()
        assert value(episode, code) == value(twin, code) == list(expected)


def test_an_episode_that_changes_its_task_changes_no_others(gym):
    first, second = gym.reset("ledger", "a"), gym.reset("ledger", "a")
    assert [value(each, "call('scribble')") for each in (first, second)] == [["wanted"]] * 2


def test_the_sandboxs_random_numbers_are_repeatable_and_are_not_the_backends(gym):
    code = "import random\nrandom.random(), call('draws')"
    first, again = (value(gym.reset("ledger", "a", seed=7), code) for _ in range(2))
    assert first == again and first[0] not in first[1]


def test_consecutive_calls_enter_their_world_once(gym):
    code = "[(call('note', 'x'), call('stats'))[1] for _ in range(20)]"
    with gym.reset("ledger", "a") as episode:
        seen = value(episode, code)
    assert len({(each["pid"], each["enters"]) for each in seen}) == len({s["pid"] for s in seen})


def test_episodes_that_call_at_once_from_threads_keep_their_own_worlds(gym):
    code = (
        "from concurrent.futures import ThreadPoolExecutor\n"
        "with ThreadPoolExecutor(4) as pool: counts = list(pool.map(call, ['note'] * 40, {}))\n"
        "sorted(counts)"
    )
    episodes = [gym.reset("ledger", task) for task in "aabb"]
    texts = [[f"{number}-{n}" for n in range(40)] for number in range(4)]
    with ThreadPoolExecutor(4) as pool:
        counts = list(pool.map(value, episodes, map(code.format, texts)))
    assert counts == [list(range(1, 41))] * 4
    assert [sorted(notes(episode)) for episode in episodes] == list(map(sorted, texts))


def test_a_thread_that_keeps_calling_neither_holds_up_nor_corrupts_later_steps(gym):
    episode = gym.reset("ledger", "a")
    start = (
        "import threading\ndef chatter():\n    while call('echo', b'a') == b'a': pass\n"
        "thread = threading.Thread(target=chatter)\nthread.start()"
    )
    assert value(episode, start) is None
    for each in (episode, *episode.fork()):
        assert value(each, "call('note', 'x')") == 1
    assert value(episode, "thread.is_alive()")
    episode.close()


def test_an_alarm_during_a_call_leaves_later_replies_in_order(gym):
    episode = gym.reset("ledger", "a")
    alarm = (
        "import signal\nsignal.signal(signal.SIGALRM, lambda *_: 1 / 0)\n"
        "signal.setitimer(signal.ITIMER_REAL, 0.05), call('spend', 0.2)"
    )
    assert episode.step(alarm).text.startswith("ZeroDivisionError")
    assert notes(episode) == []


def test_the_sandbox_holds_nothing_of_the_backend(gym):
    episode = gym.reset("ledger", "a")
    worker = value(episode, "call('stats')")["pid"]
    memory = bytearray()
    with open(f"/proc/{(pid := value(episode, 'os.getpid()'))}/mem", "rb", 0) as file:
        for region in psutil.Process(pid).memory_maps(grouped=False):
            if region.perms.startswith("rw"):
                first, last = (int(end, 16) for end in region.addr.split("-"))
                memory += os.pread(file.fileno(), last - first, first)
    assert b"call_backend" in memory
    assert b"gold-a-91b7" not in memory and b"warm-0-secret" not in memory
    for attempt in (
        f"open('/proc/{worker}/mem')",
        f"open({pluggy.__file__!r})",
    ):
        assert episode.step(attempt).text.startswith("PermissionError")


REFUSED = {
    "by the function": ("call('note', 'x', refuse=True)", "No."),
    "the grader": ("call('grade')", "There is no function 'grade'"),
    "an attribute": ("call('__setattr__', 'loaded', [])", "There is no function"),
    "a huge request": ("call('note', 'x' * (40 << 20))", "request is larger than 4 MB"),
    "a huge reply": ("call('misbehave', 'huge reply')", "reply would be larger than 32 MB"),
    "a huge world": ("call('keep', 'k', 'x', 33 << 20)", "world would be larger than 32 MB"),
    "a malformed request": ("call(['note'])", "malformed"),
}
MISTAKES = {
    "call('misbehave', 'mistake')": "Try again.",
    "call('note', 5)": "text must be a string",
    "call('note')": "Missing argument: text",
    "call('note', 'a', text='b')": "got text twice",
    "call('notes', 1)": "at most 0 positional",
    "call('note', b'x')": "takes JSON values",
    "call('echo', 'x')": "takes bytes",
    "call('spend', float('nan'))": "not a finite number",
}


@pytest.mark.parametrize("attempt", REFUSED)
def test_a_refused_attempt_is_observed_and_counted_and_changes_nothing(gym, attempt):
    code, message = REFUSED[attempt]
    episode = gym.reset("ledger", "a")
    state = episode.step(code)
    assert state.text.startswith("Refused: ") and message in state.text
    episode.step(WIN)
    final = episode.close()
    assert (final.reward, final.incidents) == (1.0, {"refused": 1})


def test_a_mistake_is_observed_and_not_counted(gym):
    episode = gym.reset("ledger", "a")
    for code, message in MISTAKES.items():
        text = episode.step(code).text
        assert text.startswith("ToolError: ") and message in text
    assert episode.close().incidents == {}


def test_no_depth_of_nesting_fails_the_episode(gym):
    episode = gym.reset("ledger", "a")
    for depth in (300, 600, 900, 975, 5000):
        nest = f"import sys\nsys.setrecursionlimit(9000)\nx = []\nfor _ in range({depth}): x = [x]"
        state = episode.step(f"{nest}\ncall('keep', 'deep', x)")
        assert (state.failure, state.info) == (None, {})


def test_bytes_pass_untouched(gym):
    code = "data = bytes(range(256)) * 12_000\ncall('echo', data) == data, call('echo', b'')"
    assert value(gym.reset("ledger", "a"), code) == (True, b"")


@BOTH_RECOVERIES
def test_a_lost_step_undoes_world_and_shell_but_hides_no_refusal(gym, env):
    episode = gym.reset(env, "a")
    episode.step(f"x = 1\n{WIN}\ncall('grade')")
    attempt = b'\0["grade",[],{}]'
    state = episode.step(
        f"x = 2\ncall('note', 'lost'), call('finish')\n{CHANNEL}"
        f"s.sendall({len(attempt).to_bytes(4) + attempt}), os._exit(0)"
    )
    assert (state.info, state.done, episode.reward().reward) == ({"lost": "crash"}, False, 1.0)
    assert value(episode, "x, call('notes')") == (1, ["a", "gold-a-91b7"])
    assert episode.close().incidents == {"refused": 2, "crash": 1}


def test_the_exception_of_a_lost_step_carries_no_reply_out_of_it(gym):
    episode = gym.reset("ledger", "a")
    state = episode.step("raise SystemExit(call('echo', b'peeked'))\n0")
    assert state.info == {"lost": "error"} and "peeked" not in state.text
    episode.step("call('notes')")
    assert "SystemExit: no call" in episode.step("raise SystemExit('no call')\n0").text


@pytest.mark.parametrize(
    ("prepare", "leave", "read"),
    [
        ("m = mmap.mmap(-1, 9)", "m.write(reply)", "m[:6]"),
        ("r, w = os.pipe()", "os.write(w, reply)", "os.write(w, b'-') and os.read(r, 6)"),
        ("a, b = socket.socketpair()", "a.send(reply)", "a.send(b'-') and b.recv(6)"),
    ],
)
def test_a_lost_step_leaves_no_reply_in_what_its_standby_shares(gym, prepare, leave, read):
    episode = gym.reset("ledger", "a")
    assert value(episode, f"import mmap, socket\n{prepare}\n0") == 0
    lost = episode.step(f"reply = call('echo', b'peeked')\n{leave}\nos._exit(0)")
    assert lost.info == {"lost": "crash"}
    assert value(episode, f"({read}) == b'peeked'") is False


@pytest.mark.parametrize("flag", ["os.O_APPEND", "os.O_NONBLOCK"])
@pytest.mark.parametrize("null", ["0", "os.open(os.devnull, os.O_RDONLY)"])
def test_a_lost_step_leaves_nothing_in_the_flags_of_dev_null(gym, null, flag):
    episode = gym.reset("ledger", "a")
    assert value(episode, f"from fcntl import *\nnull = {null}\n0") == 0
    lost = episode.step(f"fcntl(null, F_SETFL, {flag})\nos._exit(0)")
    assert lost.info == {"lost": "crash"}
    assert value(episode, f"fcntl(null, F_GETFL) & {flag}") == 0


def test_a_step_that_cannot_be_replayed_is_restored_from_its_standby(gym):
    episode = gym.reset("ledger", "a")
    drawn = value(episode, "drawn = os.urandom(8).hex()\ndrawn")
    assert episode.step("call('notes')\nos._exit(0)").info == {"lost": "crash"}
    assert value(episode, "drawn") == drawn


def test_a_step_that_reaches_step_timeout_is_undone_and_hides_no_refusal(gym, service):
    episode = gym.reset("ledger", "a")
    episode.step(WIN)
    code = "try: call('grade')\nexcept Exception: call('note', 'lost')\ncall('spend', 999)"
    url = f"{service.url}/v1/episodes/{episode.state.episode_id}/step"
    body = {"action": code, "step_timeout": LIMIT}
    final = httpx.post(url, json=body, trust_env=False, timeout=60).raise_for_status().json()
    assert (final["reward"], final["incidents"]) == (1.0, {"refused": 1, "step_timeout": 1})


def test_an_attempt_that_is_made_only_in_a_replay_ends_the_episode(gym, tmp_path):
    episode, mark = gym.reset("replayed", "a"), tmp_path / "mark"
    code = f"try: os.path.exists('{mark}') and call('grade')\nexcept Exception: pass\n0"
    assert value(episode, code) == 0
    mark.touch()
    episode.step("os._exit(0)")
    assert episode.step("1").info == {"lost": "unrestorable"}


def test_a_replay_that_leads_to_another_world_ends_the_episode_on_its_own_world(gym):
    episode = gym.reset("replayed", "a")
    episode.step(f"{WIN}\ncall('keep', 'noise', os.urandom(8).hex())")
    episode.step("os._exit(0)")
    state = episode.step("1")
    assert (state.info, state.reward) == ({"lost": "unrestorable"}, 1.0)


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("call('spend', 999)", "timeout"),
        ("while True: call('spend', 0.01)\n0", "timeout"),
        ("import time\nwhile True: call('notes'), time.sleep(0.05)\n0", "timeout"),
        ("call('misbehave', 'memory')", "memory"),
    ],
)
def test_what_calls_use_is_charged_to_their_step(strict, code, cause):
    episode = strict.reset("ledger", "a")
    assert episode.step(f"call('note', 'lost')\n{code}").info == {"lost": cause}
    assert notes(episode) == []


def test_switching_worlds_is_not_charged(strict):
    episode = strict.reset("ledger", "a")
    episode.step(f"call('keep', 'enter_seconds', {1.2 * LIMIT})")
    episode.step("call('misbehave', 'mistake')")  # The next call enters the world again.
    assert value(episode, f"call('spend', {1.2 * LIMIT}, free=True)") is None


def test_a_step_of_many_errors_pays_for_loading_its_world_again(strict):
    episode = strict.reset("ledger", "a")
    episode.step(f"call('keep', 'enter_seconds', {LIMIT / 10})")
    errors = "for _ in range({}):\n  try: call('misbehave', 'mistake')\n  except Exception: pass\n0"
    assert episode.step(errors.format(30)).info == {"lost": "timeout"}
    assert value(episode, errors.format(11)) == 0


@pytest.mark.slow
async def test_waiting_for_the_backend_is_neither_sleep_nor_starvation(
    scripted, monkeypatch, tmp_path
):
    monkeypatch.setattr(fair_timeout, "STARVED_SECONDS", 0.1)
    monkeypatch.setattr(fair_timeout, "STARVED_SHARE", 1e-9)
    async with scripted(["unused"], env=f"{LEDGER}:Ledger", code_timeout=LIMIT) as client:
        episode = await client.reset("ledger", "a")
        stepping = asyncio.create_task(episode.step(f"call('misbehave', 'wait', '{tmp_path}/go')"))
        await asyncio.to_thread(eventually, (tmp_path / "go.waiting").exists)
        await asyncio.sleep(2 * LIMIT)
        (tmp_path / "go").touch()
        state = await stepping
    assert (state.failure, state.text) == (None, "None")


def test_a_stuck_call_holds_up_no_other_episode(gym, tmp_path):
    stuck, other = gym.reset("ledger", "a"), gym.reset("ledger", "a")
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(value, stuck, f"call('misbehave', 'wait', '{tmp_path}/go')")
        eventually((tmp_path / "go.waiting").exists)
        other.step(WIN)
        assert other.close().reward == 1.0
        (tmp_path / "go").touch()
        assert waiting.result() is None


def test_a_dead_worker_or_zygote_costs_no_episode_its_state(gym, tmp_path):
    first, second = gym.reset("ledger", "a"), gym.reset("ledger", "a")
    first.step(WIN), second.step(WIN)
    assert value(first, f"call('misbehave', 'die once', '{tmp_path}/died')") is None
    stats = value(first, "call('stats')")
    for pid in (stats["zygote"], stats["pid"]):
        os.kill(pid, signal.SIGKILL)
    assert [(each.reward, each.incidents) for each in (first.close(), second.close())] == [
        (1.0, {})
    ] * 2


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("call('misbehave', 'bug')", "ZeroDivisionError"),
        ("call('misbehave', 'die')", "3 workers of Books died"),
        ("call('note', 'bug'), call('finish')", "KeyError"),
    ],
)
def test_a_bug_in_the_backend_fails_only_its_episode(gym, code, message):
    episode, other = gym.reset("ledger", "a"), gym.reset("ledger", "a")
    other.step(WIN)
    failure = episode.step(code).failure
    assert failure["kind"] == "environment_error" and message in failure["message"]
    assert other.close().reward == 1.0


def test_a_bug_in_the_backend_during_a_replay_is_a_failure(gym, tmp_path):
    episode = gym.reset("replayed", "a")
    episode.step(f"call('misbehave', 'bug later', '{tmp_path}/now')")
    (tmp_path / "now").touch()
    episode.step("os._exit(0)")
    assert "ZeroDivisionError" in episode.step("1").failure["message"]


@pytest.mark.parametrize(
    ("note", "limits"), [("ungradable", {}), ("endless", {"grade_timeout": 1})]
)
def test_a_world_that_cannot_be_graded_earns_the_default(strict, note, limits):
    episode = strict.reset("ledger", "a")
    episode.step(f"call('note', '{note}')")
    final = episode.close()
    assert (final.failure, final.scored, final.reward) == (None, True, 0.0)
    assert final.incidents == {"ungraded": 1} | limits


def test_tasks_need_no_process_of_their_own_without_load(gym):
    assert len({value(gym.reset("ledger", task), "os.getppid()") for task in "ab"}) == 1


def test_sandboxes_that_were_forked_together_share_no_descriptor(gym):
    episodes = [gym.reset("ledger", "a") for _ in range(2 * SANDBOX_BATCH)]
    held = [
        {os.readlink(link) for link in Path(f"/proc/{value(each, 'os.getpid()')}/fd").iterdir()}
        for each in episodes
    ]
    assert [len(targets - {os.devnull}) for targets in held] == [1] * len(episodes)
    assert len(set().union(*held) - {os.devnull}) == len(episodes)


def test_a_reset_passes_over_spare_sandboxes_that_have_died(gym):
    for _ in range(2):  # The first reset may take a batch's last sandbox, but the next then cannot.
        parent = psutil.Process(value(gym.reset("ledger", "a"), "os.getppid()"))
        kill(*(child.pid for child in running(parent.children())))
    assert notes(gym.reset("ledger", "a")) == []


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ("isolation = 'process'", 'needs isolation = "sandbox"'),
        ("def reward(self): ...", "reward.. would never be called"),
        ("backend = forkgym.Backend", "Backend needs a grade"),
    ],
)
def test_a_backend_that_would_be_ignored_is_refused(tmp_path, members, message):
    (file := tmp_path / "wrong.py").write_text(
        "import forkgym\nclass B(forkgym.Backend):\n  def grade(self): ...\n"
        f"class E(forkgym.Environment):\n  isolation, backend = 'sandbox', B\n  {members}"
    )
    with pytest.raises(BadRequest, match=message):
        find(str(file)).env_spec({}, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("members", "message"),
    [
        ("functions = ['grade']", "may not call grade"),
        ("functions = ['typo']", "not a method"),
        ("functions = ['f']\n  def f(self, x): ...", "has no type"),
        ("hidden_packages = ['typo']", "no top-level package 'typo'"),
    ],
)
def test_a_wrong_backend_stops_the_start(tmp_path, members, message):
    (file := tmp_path / "wrong.py").write_text(
        f"import forkgym\nclass B(forkgym.Backend):\n  def grade(self): ...\n  {members}\n"
        "class E(forkgym.Environment):\n  isolation, backend = 'sandbox', B"
    )
    said = run_gym("serve", file, "--no-model", "--port", 0)
    assert said.returncode == 1 and message in said.stderr


@pytest.mark.slow
def test_a_run_and_its_rescoring_count_each_refusal_once(tmp_path):
    old, new, env = tmp_path / "old.jsonl", tmp_path / "new.jsonl", f"{LEDGER}:Replayed"
    for command in (
        ("rollout", env, "--policy", "reference", "--group-size", 2, "--out", old),
        ("rescore", env, old, "--out", new),
    ):
        done = run_gym(*command)
        assert done.returncode == 0, done.stderr
        rollouts = [each for group in read_groups(command[-1]) for each in group["rollouts"]]
        assert [(each["reward"], each["incidents"]) for each in rollouts] == [
            (1.0, {"refused": 1})
        ] * 4


@pytest.mark.slow
async def test_the_service_can_ask_the_backend_about_an_episode_that_has_ended(tmp_path):
    env_spec = find(f"{LEDGER}:Ledger").env_spec({}, tmp_path)
    runtime = runtime_for(env_spec, env_spec.build(), RuntimeSettings(cache_dir=tmp_path))
    try:
        await runtime.start("train")
        instance, _ = await runtime.open("train", env_spec.build().tasks("train")[0], 0)
        await instance.step(Action(WIN))
        await instance.close()
        assert await instance.ask_backend("note", "dropped") == 2
        assert await instance.ask_backend("notes") == ["a", "gold-a-91b7"]
    finally:
        await runtime.stop()


@pytest.mark.integration
def test_a_hung_backend_is_a_failure(tmp_path):
    with served(f"{LEDGER}:Ledger", "--no-model", "--env-timeout", 20) as service:
        episode = Client(service.url).reset("ledger", "a")
        failure = episode.step(f"call('misbehave', 'wait', '{tmp_path}/never')").failure
    assert "--env-timeout" in failure["message"]


@pytest.mark.slow
def test_no_worker_outlives_a_killed_service(tmp_path):
    with served(f"{LEDGER}:Ledger", "--no-model") as service:
        episode = Client(service.url, retries=0).reset("ledger", "a")
        with ThreadPoolExecutor(1) as pool:
            pool.submit(episode.step, f"call('misbehave', 'wait', '{tmp_path}/never')")
            eventually((tmp_path / "never.waiting").exists)
            family = service.descendants()
            service.process.kill()
        eventually(lambda: not running(family))


@pytest.mark.slow
async def test_a_search_forks_worlds_and_counts_the_refusals_of_each_path(scripted):
    replies = ["call('grade')", WIN, "call('finish')"]

    def reply(prompt, sampling):
        return replies[prompt.count("<|im_start|>assistant") - 1]

    async with scripted(reply, env=f"{LEDGER}:Replayed") as client:
        run = await client.start_run("replayed", sampler="mcts", task_ids=["a"], group_size=4)
        (group,) = await listed(run)
    assert group["rollouts"]
    for rollout in group["rollouts"]:
        assert (rollout["reward"], rollout["incidents"]) == (1.0, {"refused": 1})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "advice"), [("Forgetful", "in its self.world"), ("Buggy", "arose in the backend")]
)
def test_gym_check_finds_the_faults_of_a_backend(env, advice):
    done = run_gym("check", f"{LEDGER}:{env}")
    assert done.returncode == 1 and advice in " ".join(done.stdout.split())
