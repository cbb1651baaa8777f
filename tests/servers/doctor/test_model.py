"""Each check of the model, against a stand-in engine that is broken in just that way."""

import asyncio
import sys

import pytest
from tests.servers.doctor.stand_ins import CONTEXT
from tests.support import COUNTER, free_port

from forkgym.tokens.template_traits import TOOL
from forkgym_servers.doctor import load, logprobs, sleep
from forkgym_servers.model import engine_commands, hardware

START = "model replica "
EVERYTHING = START + "data format logprobs service rollout overflow weights sleep load"


def urls(engines):
    return ",".join(engine.url for engine in engines)


def disturbing(folder):
    (shared := folder / "shared").mkdir()
    return {"disturb_servers": True, "shared_dir": shared}


async def test_a_sound_engine_passes_every_check(doctor, embedded, engine, model):
    before = {file: file.read_bytes() for file in model.iterdir()}
    report = await doctor(EVERYTHING, **embedded, max_episodes=4)
    ran = {line.name: line.verdict for line in report.values() if line.verdict != "skip"}
    assert ran == dict.fromkeys(EVERYTHING.split(), "ok"), report
    report.assert_says("sleep", "ok", "freed 96.7 of 97.7 GiB")
    report.assert_says("overflow", "ok", f"{CONTEXT - 8:,} tokens")
    assert report.concurrency in (1, 2, 4)
    # Only the files with the first and last norms were copied, and the model is as it was.
    assert [name for name, is_link in engine.loaded[0].items() if is_link] == ["3.safetensors"]
    assert {file: file.read_bytes() for file in model.iterdir()} == before


async def test_running_servers_are_only_sampled_and_a_paused_one_is_left_alone(doctor, engines):
    engines[1].is_paused = True
    report = await doctor(EVERYTHING, model_url=urls(engines), max_episodes=2)
    report.assert_says("replica 1", "skip", "a trainer may be using it")
    report.assert_says("rollout counter", "ok")
    for label in ("weights", "sleep", "load"):
        report.assert_says(label, "skip", "--disturb-servers")
    assert [engine.controls for engine in engines] == [[], []]


async def test_one_dead_replica_hides_nothing(doctor, engine):
    model_url = f"{engine.url},http://127.0.0.1:{free_port()}"
    report = await doctor(START + "logprobs", model_url=model_url)
    report.assert_says("replica 1", "FAIL", "did not answer", "--model-url")
    report.assert_says("logprobs", "ok")


async def test_an_engine_that_cannot_start(doctor, model, tmp_path, monkeypatch):
    dies = [sys.executable, "-Sc", "raise ValueError('More KV cache is needed than is available')"]
    monkeypatch.setattr(hardware, "choose_engine", lambda wanted: "vllm")
    monkeypatch.setattr(engine_commands, "engine_command", lambda *_, **__: dies)
    options = {"keep_logs": tmp_path / "logs"}
    report = await doctor(START + "format logprobs", options=options, model=str(model))
    report.assert_says("replica 0", "FAIL", "ends with:\n  ", "Lower max_model_len")
    report.assert_says("format", "ok")
    report.assert_says("logprobs", "skip", "No replica")
    (log,) = options["keep_logs"].iterdir()
    assert "Traceback" in log.read_text()


async def test_a_model_without_a_chat_template(doctor, engine, model):
    (model / "chat_template.jinja").unlink()
    report = await doctor(START + "format", model_url=engine.url)
    report.assert_says("model", "FAIL", "has no chat template")
    report.assert_says("format", "skip", "It needs model")


async def test_a_hosted_model_gets_one_request(doctor, engine):
    engine.key = "right"
    report = await doctor(EVERYTHING, engine="openai", model="m", model_url=engine.url)
    report.assert_says("model", "FAIL", "GYM_MODEL_API_KEY")
    report.assert_says("load", "skip", "costs money")


async def test_a_format_that_cannot_read_the_calls_of_an_environment_with_tools(
    doctor, engine, model, tmp_path
):
    template = model / "chat_template.jinja"
    template.write_text(template.read_text().replace("tool_call>", "invoke>"))
    env = tmp_path / "shop.py"
    env.write_text(COUNTER.read_text() + f"    tools = [{TOOL!r}]\n")
    report = await doctor(
        START + "data format rollout", [env], model_url=engine.url, model_format="hermes"
    )
    report.assert_says("format", "FAIL", "cannot read the calls")
    report.assert_says("rollout shop", "skip", "It needs format")


@pytest.mark.parametrize(
    ("fault", "check", "verdict", "detail", "fix"),
    [
        ("rescores badly", "logprobs", "FAIL", "factor of 2.01", "quantization"),
        ("is noisy", "logprobs", "warn", "factor of 1.10", "quantization"),
        ("truncates", "overflow", "FAIL", "beyond its context", "truncation"),
        ("hides errors", "overflow", "FAIL", "did not report an overflow", "proxy"),
        ("short context", "overflow", "FAIL", "which fits", "--max-model-len"),
        ("ignores weights", "weights", "FAIL", "still replies as before", "Do not train"),
        ("stays changed", "weights", "FAIL", "does not reply as before", "Do not train"),
        ("keeps its cache", "weights", "FAIL", "earlier weights", "enable_prefix_caching"),
        ("keeps memory", "sleep", "FAIL", "freed 0.0 of 97.7 GiB", "enable_sleep_mode"),
        ("wakes changed", "sleep", "FAIL", "before it slept", "Do not put"),
    ],
)
async def test_a_faulty_engine(doctor, embedded, engine, fault, check, verdict, detail, fix):
    engine.faults = {fault}
    (await doctor(START + check, **embedded)).assert_says(check, verdict, detail, fix)


async def test_replicas_with_different_weights(doctor, engines):
    engines[1].logprob = -2.0
    report = await doctor(START + "logprobs", model_url=urls(engines))
    report.assert_says("logprobs", "FAIL", "Replica 0 and replica 1", "the same weights")


async def test_logprobs_that_ignore_the_temperature_of_runs(doctor, engine):
    engine.raw_logprobs = True
    report = await doctor(START + "logprobs", model_url=engine.url, temperature=0.7)
    report.assert_says("logprobs", "FAIL", "--logprobs-mode processed_logprobs")


@pytest.mark.parametrize(
    ("program", "verdict", "detail"),
    [
        ("print('LOGPROBS', [-1.0] * 64)", "ok", "factor of 1.0000"),
        ("print('LOGPROBS', [-2.0] * 64)", "FAIL", "factor of 2.7"),
        ("raise SystemExit('Unknown architecture')", "skip", "Unknown architecture"),
    ],
)
async def test_transformers(doctor, embedded, tmp_path, monkeypatch, program, verdict, detail):
    (file := tmp_path / "program.py").write_text(program)
    monkeypatch.setattr(logprobs, "PROGRAM", file)
    monkeypatch.setattr(hardware, "installed", lambda module: True)
    (await doctor(START + "transformers", **embedded)).assert_says("transformers", verdict, detail)


async def test_one_replica_that_misses_an_update_is_named(doctor, engines, tmp_path):
    engines[1].faults, options = {"ignores weights"}, disturbing(tmp_path)
    report = await doctor(START + "weights", options=options, model_url=urls(engines))
    report.assert_says("weights", "FAIL", "Replica 1 accepted")
    assert [engine.logprob for engine in engines] == [-1, -1]
    assert [*options["shared_dir"].iterdir()] == []


async def test_trained_weights_are_named_as_a_cause_of_a_changed_reply(doctor, engine, tmp_path):
    engine.logprob, options = -3.0, disturbing(tmp_path)
    report = await doctor(START + "weights", options=options, model_url=engine.url)
    report.assert_says("weights", "FAIL", "held trained weights", "Restart the servers")
    engine.logprob = -1.0  # It has restarted with the model's own weights.
    report = await doctor(START + "weights", options=options, model_url=engine.url)
    report.assert_says("weights", "ok")


@pytest.mark.parametrize(
    ("count", "faults", "verdict"), [(1, (), "ok"), (1, {"keeps memory"}, "FAIL"), (0, (), "skip")]
)
async def test_the_sleep_of_a_running_server(doctor, engine, smi, tmp_path, count, faults, verdict):
    smi.set(count=count, used=100_000)
    engine.gpu, engine.faults = smi, faults
    report = await doctor(START + "sleep", options=disturbing(tmp_path), model_url=engine.url)
    assert report["sleep"].verdict == verdict and "/wake_up" in engine.controls


async def test_an_engine_is_not_put_to_sleep_in_too_little_memory(
    doctor, embedded, engine, monkeypatch
):
    monkeypatch.setattr(sleep, "weight_bytes", lambda folder: 10**15)
    report = await doctor(START + "sleep", **embedded)
    report.assert_says("sleep", "FAIL", "and less is free", "level=2")
    assert engine.controls == []


@pytest.mark.parametrize(
    ("check", "route"), [("weights", "/reset_prefix_cache"), ("sleep", "/sleep")]
)
async def test_an_interrupted_check_restores_a_running_server(
    doctor, engine, tmp_path, check, route
):
    options = disturbing(tmp_path)

    async def interrupt():
        task.cancel()

    engine.before[route] = interrupt
    task = asyncio.create_task(doctor(START + check, options=options, model_url=engine.url))
    with pytest.raises(asyncio.CancelledError):
        await task
    assert engine.logprob == -1 and len(engine.loaded) == 2 * (check == "weights")
    assert engine._resumed.is_set() and (check == "weights" or "/wake_up" in engine.controls)
    assert [*options["shared_dir"].iterdir()] == []


async def test_an_agent_that_cannot_load_hides_no_check_of_the_model(doctor, engine, tmp_path):
    agent = f"{tmp_path}/missing.py:play"
    report = await doctor(EVERYTHING, model_url=engine.url, agent=agent, max_episodes=1)
    report.assert_says("service", "FAIL", "missing.py")
    report.assert_says("rollout counter", "skip", "It needs service")
    report.assert_says("overflow", "ok")


async def test_a_context_that_is_too_short_for_the_first_prompt(doctor, engine):
    names = START + "data service rollout"
    report = await doctor(names, [COUNTER], model_url=engine.url, max_model_len=8)
    report.assert_says("rollout counter", "FAIL", "raise --max-model-len")


async def test_an_engine_that_fails_under_load(doctor, engine, monkeypatch):
    clocked(engine, monkeypatch, batch=64)
    engine.faults = {"overloads"}
    report = await doctor(START + "load", options={"disturb_servers": True}, model_url=engine.url)
    report.assert_says("load", "FAIL", "With 8 calls at once", "max_num_seqs")


async def test_the_load_test_finds_the_size_of_an_engines_batch(doctor, engine, monkeypatch):
    clocked(engine, monkeypatch, batch=8)
    report = await doctor(START + "load", options={"disturb_servers": True}, model_url=engine.url)
    report.assert_says("load", "ok", "Set concurrency to 8. It is 64 now.")
    assert report.concurrency == 8 and "32: 1,024." in report["load"].detail


async def test_the_load_test_stops_at_max_episodes(doctor, embedded, engine, monkeypatch):
    clocked(engine, monkeypatch, batch=8)
    report = await doctor(START + "load", **embedded, max_episodes=2)
    report.assert_says("load", "ok", "to 2, which is all that max_episodes allows.")


def clocked(engine, monkeypatch, batch):
    """Let each batch take a second of a pretended clock, once all of a step's calls have come."""
    now, barriers = [0], []

    async def in_one_step(calls):
        calls = [*calls]
        barriers[:] = [asyncio.Barrier(len(calls) or 1)]
        now[0] += -(-len(calls) // batch)
        return await gather(calls)

    async def work():
        if barriers:
            await barriers[0].wait()

    gather, engine.work = load.gather_or_cancel, work
    monkeypatch.setattr(load, "gather_or_cancel", in_one_step)
    monkeypatch.setattr(load, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
