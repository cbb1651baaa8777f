"""The `gym` command."""

import sys

import typer

from forkgym.errors import GymError
from forkgym_servers.cli import environments, report, rollout, serve
from forkgym_servers.cli.terminal import messages, show_logs

app = typer.Typer(
    help="Turn agent environments into RL training data.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # Its tracebacks print local variables, keys among them.
    rich_markup_mode="markdown",
)
app.command()(serve.serve)
app.command()(rollout.rollout)
app.command()(report.report)
app.command("list")(environments.list_environments)
app.command()(environments.prepare)


def main() -> None:
    if sys.platform != "linux":
        sys.exit("forkgym's service needs Linux. Elsewhere, run it in a Linux container or VM.")
    show_logs()
    try:
        app()
    except GymError as error:
        messages.print(f"Error: {error}", style="red")
        sys.exit(1)
