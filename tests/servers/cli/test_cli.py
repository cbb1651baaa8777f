"""The `gym` command: its output, its settings and its refusals."""

import json
import re
import signal
import subprocess
import sys

import httpx
import psutil
import pytest
from tests.support import (
    COUNTER,
    ENVS,
    GYM,
    PROBES,
    clean_environment,
    eventually,
    read_groups,
    refusal,
    run_gym,
    running,
    served,
)
from typer.testing import CliRunner

from forkgym_servers.cli.app import app
from forkgym_servers.settings_loading import load_settings

REFERENCE = ("rollout", COUNTER, "--policy", "reference")
SERVE = ("serve", COUNTER, "--no-model", "--port", 0)


def test_rollout_writes_groups_with_progress_and_a_summary_that_report_repeats(tmp_path):
    (out := tmp_path / "out.jsonl").write_text("old\n")
    done = run_gym(*REFERENCE, "--group-size", 2, "--out", out, cwd=tmp_path)
    assert [len(group["rollouts"]) for group in read_groups(out)] == [2, 2, 2]
    assert "3/3 groups" in done.stderr
    assert re.search(r"reward/total +6\.000", done.stdout)
    assert "sampled tokens" not in done.stdout
    # The tables of where the time went follow, which `gym rollout` shortens.
    summary, times, _ = done.stdout.split("\n\n", 2)
    assert run_gym("report", out, out).stdout.startswith(summary) and "largest share" in times
    assert list(tmp_path.iterdir()) == [out]


def test_flags_beat_variables_which_beat_the_file(tmp_path):
    (config := tmp_path / "gym.yaml").write_text("limit: 1\ngroup_size: 2\nmax_turns: 1\nseed: 9")
    env = {"GYM_GROUP_SIZE": 3, "GYM_SEED": 8}
    run_gym(*REFERENCE, "--config", config, "--seed", 0, "--out", tmp_path / "out", env=env)
    (group,) = read_groups(tmp_path / "out")
    assert group["seed"] == 0
    assert [rollout["stop_reason"] for rollout in group["rollouts"]] == ["max_turns"] * 3


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("max_turn: 3", "Did you mean 'max_turns'"),
        ("max-turns: 3", "Did you mean 'max_turns'"),
        ("max_turns: many", "max_turns: Input should be a valid integer"),
        ("seed: 1\nseed: 2", "line 2, sets seed again"),
        ("seed: [", "not valid YAML"),
        ("- seed", "key: value"),
        ("envs: {plain: {options: {greting: hi}}}", "Did you mean 'greeting'"),
        ("envs: {plain: {reward_weights: {style: 1}}}", "no reward 'style'"),
    ],
)
def test_a_bad_config_is_refused_with_the_cause(tmp_path, text, said):
    (config := tmp_path / "gym.yaml").write_text(text)
    assert said in refusal("serve", PROBES["plain"], "--no-model", "--config", config)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (("serve", "apworld"), "Did you mean 'appworld'"),
        (("serve", "absent.py"), "There is no file"),
        (("serve", ENVS / "probe.py"), "Name one"),
        ((*SERVE, COUNTER), "Two environments are called counter"),
        ((*SERVE, "--host", "0.0.0.0"), "GYM_API_KEY"),
        ((*SERVE, "--state-dir", COUNTER), "Choose another --state-dir"),
        ((*SERVE, "--config", "absent.yaml"), "Cannot read the config"),
        ((*REFERENCE, "--limit", "0"), "limit: Input should be greater"),
        ((*REFERENCE, "--task-ids", "tenn"), "Did you mean 'ten'"),
        ((*REFERENCE, "--split", "test"), "Its splits: train"),
        ((*REFERENCE, "--chat-template-kwargs", "{"), "must be JSON"),
        ((*REFERENCE, "--out", "."), "Cannot write"),
        ((*REFERENCE, "--url", "localhost:1"), "must look like http://"),
        (("rollout", PROBES["plain"], "--policy", "reference"), "no reference solution"),
        ((*REFERENCE, "--url", "http://127.0.0.1:1", "--require-sandbox"), "to `gym serve`"),
        (("prepare", COUNTER), "no data to prepare"),
        (("report", "absent.jsonl"), "Cannot read"),
        (("report", COUNTER), "line 1, is not a group"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_command_is_refused_with_the_cause(arguments, said):
    assert said in refusal(*arguments)


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("import forkgym\nimport absent", "line 2, cannot be loaded: ModuleNotFoundError"),
        ("x = (", "SyntaxError"),
        ("x = 1", "no subclass of forkgym.Environment"),
        ("class E(Environment): pass", "needs a tasks(split) method"),
        ("class E(Environment): splits = 'train'", "must be a list"),
        ("class E(Environment): reward_defaults = {'a': 0, 'b': 0}", "reward_weights"),
        ("class E(Environment): tasks = lambda *_: [Task('a')] * 2", "several tasks with the id"),
        ("class E(Environment): tasks = lambda *_: ['a']", "must give forkgym.Task"),
    ],
)
def test_a_bad_environment_file_is_refused_with_the_cause(tmp_path, source, said):
    imports = "from forkgym import Environment, Task\n" * ("class" in source)
    (file := tmp_path / "mine.py").write_text(imports + source)
    assert said in refusal("serve", file, "--no-model", "--port", 0)


def test_a_port_or_state_folder_in_use_is_refused(tmp_path):
    with served(COUNTER, "--no-model", "--state-dir", tmp_path) as service:
        port = httpx.URL(service.url).port
        assert f"Port {port} is in use" in refusal(*SERVE, "--port", port)
        assert "Another service is using" in refusal(*SERVE, "--state-dir", tmp_path)


def test_a_missing_extra_is_refused_with_the_fix():
    assert "[vllm]" in refusal("serve", COUNTER, "--engine", "vllm")


def test_a_refused_rollout_leaves_an_earlier_output_alone(tmp_path):
    (out := tmp_path / "out.jsonl").write_text("precious")
    refusal(*REFERENCE, "--task-ids", "nope", "--out", out)
    assert out.read_text() == "precious"


def test_ctrl_c_keeps_the_finished_groups_and_leaves_no_process(tmp_path):
    (file := tmp_path / "slow.py").write_text(
        COUNTER.read_text().replace(
            "    reward_defaults", "    isolation = 'sandbox'\n    reward_defaults"
        )
        + "\nCounter.close = lambda self: self.target == 5 and __import__('time').sleep(99)"
    )
    out = tmp_path / "out.jsonl"
    command = [GYM, "rollout", file, "--policy", "reference", "--out", out]
    with subprocess.Popen(
        command,
        env=clean_environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        eventually(lambda: out.exists() and out.read_text().count("\n") == 2)
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT)
        said = process.stdout.read()
    assert (process.returncode, running(family), len(read_groups(out))) == (130, [], 2)
    assert family
    assert "mean reward" in said
    assert "Traceback" not in said


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_report_reads_a_file_that_windows_saved(tmp_path, encoding):
    run_gym(*REFERENCE, "--out", out := tmp_path / "out.jsonl")
    out.write_bytes(
        (out.read_text().replace("\n", "\r\n\r\n") + '{"type": "end"}').encode(encoding)
    )
    assert json.loads(run_gym("report", out, "--json").stdout)["summaries"][0]["rollouts"] == 3


def test_list_names_the_built_in_environments_under_both_command_names():
    assert run_gym("list", gym=GYM.with_name("forkgym")).stdout.startswith("appworld ")
    assert run_gym("--version").stdout.startswith("forkgym 0.")


def test_the_service_imports_no_heavy_library():
    code = "import sys, forkgym_servers.http_server; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "fastapi" in loaded
    assert not {"torch", "transformers", "vllm", "ray", "tokenizers", "numpy"} & set(loaded)


def test_rollout_names_an_environment_at_a_url_as_serve_does(tmp_path):
    with served(COUNTER, f"other={COUNTER}", "--no-model") as service:
        flags = ("--policy", "reference", "--url", service.url, "--out", tmp_path / "out")
        run_gym("rollout", f"other={COUNTER}", *flags)
    assert {group["env"] for group in read_groups(tmp_path / "out")} == {"other"}


def test_help_says_what_flags_take_and_cuts_no_name_short():
    text = run_gym("rollout", "--help", env={"COLUMNS": 80}).stdout
    assert "…" not in text and "<bool>" not in text
    for flag in ("--url +URL", "--state-dir +DIR", "--step-timeout +SECONDS", "--api-key +KEY"):
        assert re.search(flag, text), flag
    words = " ".join(text.replace("│", " ").split())
    assert "sampling seeds. Default: 0." in words
    assert "One of linear, mcts, tree, threads. Default: linear." in words


@pytest.mark.parametrize(("command", "needed"), [("rollout", "--out"), ("serve", "--port")])
def test_help_begins_with_a_dozen_flags_for_a_newcomer(command, needed):
    _, arguments, first, *rest = CliRunner().invoke(app, [command, "--help"]).output.split("╭")
    flags = re.findall(r"^│ (--[\w-]+)", first, re.M)
    assert "Arguments" in arguments and "Start here" in first
    assert len(flags) == 12 and {"--model", needed} <= set(flags)
    assert all(len(re.findall(r"^│ --", panel, re.M)) <= 20 for panel in rest)


def test_check_refuses_a_flag_that_only_a_service_uses():
    done = run_gym("check", COUNTER, "--log-format", "json")
    assert done.returncode == 2 and "No such option" in done.stderr


@pytest.mark.parametrize("name", ["vllm_args", "chat_template_kwargs"])
def test_a_variable_gives_an_object_as_json(monkeypatch, name):
    monkeypatch.setenv(f"GYM_{name.upper()}", '{"enable_lora": true}')
    assert load_settings({}).flat()[name] == {"enable_lora": True}
