"""Implements `gym bench`, which load-tests an OpenAI-compatible endpoint."""

import asyncio
import contextlib
import itertools
import json
import math
import random
import resource
from enum import StrEnum
from typing import Annotated, Any

import typer
from rich.table import Table

from forkgym.data.settings import DataSettings
from forkgym.errors import BadRequest, GymError
from forkgym.user_input_validation import validated
from forkgym_servers.bench.endpoint import Endpoint
from forkgym_servers.bench.load import Load, gaps
from forkgym_servers.bench.prompts import random_prompts, read_prompts
from forkgym_servers.bench.summary import RANKS, summarize
from forkgym_servers.cli.output_and_signals import messages, results, run_until_signal
from forkgym_servers.cli.progress_bar import LINE_SECONDS
from forkgym_servers.settings_loading import parse_json

PROMPT_TOKENS = 512


class Arrivals(StrEnum):
    poisson = "poisson"
    even = "even"


def _check_positive(value: float) -> float:
    if not 0 < value < math.inf:
        raise typer.BadParameter("It must be a finite number above 0.")
    return value


def bench(
    url: Annotated[
        str,
        typer.Argument(metavar="URL", help="Send the requests to this OpenAI-compatible endpoint."),
    ],
    rate: Annotated[
        float, typer.Option(callback=_check_positive, help="Send this many requests in a second.")
    ] = 1.0,
    requests: Annotated[
        int, typer.Option(min=1, max=10**7, help="Send this many requests in all.")
    ] = 60,
    arrivals: Annotated[
        Arrivals,
        typer.Option(help="Space the requests at random, as many agents would, or evenly."),
    ] = Arrivals.poisson,
    prompt_tokens: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=10**7,
            show_default=str(PROMPT_TOKENS),
            help="Make up prompts of about this many tokens.",
        ),
    ] = None,
    data: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="Send the prompts of this JSONL, CSV or Parquet file instead of made-up ones.",
        ),
    ] = None,
    prompt_column: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Read each prompt from this column of --data."),
    ] = None,
    prompt_template: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT",
            help="Build each prompt from any columns of --data, as in '{story} {question}'.",
        ),
    ] = None,
    skip_bad_rows: Annotated[
        bool,
        typer.Option("--skip-bad-rows", help="Leave out the rows of --data that cannot be read."),
    ] = False,
    max_tokens: Annotated[
        int, typer.Option(min=1, max=10**7, help="Ask for at most this many tokens in a reply.")
    ] = 128,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Ask for this model. By default, the endpoint is asked which model it serves.",
        ),
    ] = None,
    api_key: Annotated[
        str | None,
        typer.Option(envvar="GYM_API_KEY", metavar="KEY", help="Send this key to the endpoint."),
    ] = None,
    extra_body: Annotated[
        str,
        typer.Option(
            metavar="JSON",
            help="Add these fields to each request. A field that is null is left out.",
        ),
    ] = "{}",
    timeout: Annotated[
        float,
        typer.Option(
            callback=_check_positive,
            metavar="SECONDS",
            help="Give up on a request after this many seconds.",
        ),
    ] = 1800,
    seed: Annotated[
        int | None,
        typer.Option(
            help="Derive the arrival times and prompts from this seed, to repeat an earlier "
            "benchmark. The engine may then have cached those prompts."
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Send chat requests to an endpoint at a set rate, and report latency and throughput."""
    if not isinstance(extra := parse_json(extra_body, "--extra-body"), dict):
        raise BadRequest('--extra-body must be an object, such as {"temperature": 0}.')
    if data is not None and prompt_tokens is not None:
        raise BadRequest("--prompt-tokens is for made-up prompts. Drop it or --data.")
    for flag, value in (("--prompt-column", prompt_column), ("--prompt-template", prompt_template)):
        if value is not None and data is None:
            raise BadRequest(f"{flag} is set, but there is no data to find it in. Give --data.")
    source: dict[str, object] = {"data": data, "prompt_column": prompt_column}
    source |= {"prompt_template": prompt_template, "skip_bad_rows": skip_bad_rows}
    endpoint = Endpoint(url, api_key, timeout)
    load = Load(endpoint)
    file_prompts = (
        read_prompts(validated(DataSettings, source, where="The flags")) if data is not None else []
    )
    made_up_prompts = random_prompts(prompt_tokens or PROMPT_TOKENS, random.Random(seed))
    prompts = itertools.islice(
        itertools.cycle(file_prompts) if file_prompts else made_up_prompts, requests
    )
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)  # A request in flight holds one.
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    async def send() -> None:
        nonlocal model
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(endpoint.close)
            model = await endpoint.model(model)
            messages.print(_printable(f"Sending {requests} requests for {model} at {rate:g}/s."))
            stack.callback(asyncio.create_task(_show_progress(load)).cancel)
            fields = {"model": model, "max_tokens": max_tokens, "stream": True}
            fields |= {"stream_options": {"include_usage": True}} | extra
            fields = {name: value for name, value in fields.items() if value is not None}
            bodies = (fields | {"messages": prompt} for prompt in prompts)
            await load.run(bodies, gaps(rate, arrivals == Arrivals.even, random.Random(seed)))

    signal = run_until_signal(send())
    found: dict[str, Any] = {"model": model, "rate": rate} | summarize(load)
    if 0 < len(file_prompts) < load.sent:
        found["notes"].append(
            f"The {len(file_prompts)} prompts were repeated, so a prefix cache may flatter "
            "these times."
        )
    (_print_json if as_json else _print_tables)(found)
    if signal:
        raise typer.Exit(128 + signal)
    if not found["succeeded"]:
        raise GymError("No request succeeded. The report has an example of each error.")


async def _show_progress(load: Load) -> None:
    while True:
        await asyncio.sleep(LINE_SECONDS)
        failed = sum(each.error is not None for each in load.timings)
        waiting = load.sent - len(load.timings)
        messages.print(f"{load.sent} sent, {waiting} in flight, {failed} failed")


def _print_json(found: dict[str, Any]) -> None:
    print(json.dumps(found, indent=2))
    for note in found["notes"]:
        messages.print(note, style="yellow")


def _print_tables(found: dict[str, Any]) -> None:
    spreads = Table("", "mean", *RANKS, box=None, pad_edge=False)
    for column in spreads.columns[1:]:
        column.justify = "right"
    for key, label, scale, digits in (
        ("latency", "latency, ms", 1000, 0),
        ("time_to_first_token", "time to first token, ms", 1000, 0),
        ("time_per_token", "time per token, ms", 1000, 1),
        ("prompt_tokens", "prompt tokens", 1, 0),
        ("reply_tokens", "reply tokens", 1, 0),
    ):
        if found[key]:
            spreads.add_row(label, *(f"{n * scale:.{digits}f}" for n in found[key].values()))
    if spreads.rows:
        results.print(spreads, "")

    table = Table(box=None, show_header=False, pad_edge=False)
    unfinished = f", {found['unfinished']} unfinished" if found["unfinished"] else ""
    counts = f"{found['succeeded']} of {found['sent']} in {found['seconds']:.1f} s{unfinished}"
    table.add_row("succeeded", counts)
    if found["sent_rate"]:
        table.add_row("sent at", f"{found['sent_rate']:.2f} requests/s")
    table.add_row("most in flight", str(found["most_in_flight"]))
    rates = (f"{n:.2f} {name.replace('_', ' ')}/s" for name, n in found["per_second"].items())
    table.add_row("throughput", ", ".join(rates))
    if reasons := ", ".join(f"{name} {n}" for name, n in found["finish_reasons"].items()):
        table.add_row("finish reasons", _printable(reasons))
    for kind, error in found["errors"].items():
        table.add_row(f"error: {kind}", _printable(f"{error['count']}  ({error['example']})"))
    results.print(table)
    for note in found["notes"]:
        results.print(note, style="yellow", soft_wrap=True)


def _printable(text: str) -> str:
    """Replace control characters, so that an endpoint's text cannot steer the terminal."""
    return "".join(c if c.isprintable() else " " for c in text)
