"""Registers the subcommands of `gym`."""

from importlib.metadata import version
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

from forkgym_servers.cli import (
    bench,
    check,
    doctor,
    export,
    list_and_prepare,
    new_environment,
    report,
    rescore,
    rollout,
    serve,
    tasks_to_parquet,
    view_web_page,
)
from forkgym_servers.cli.settings_flags import FIRST_PANEL


class _BareSwitches:
    """This mixin removes the `<bool>` that Typer prints beside a switch, which takes no value."""

    def get_params(self, context: Any) -> Any:
        parameters = super().get_params(context)  # type: ignore[misc]
        for parameter in parameters:
            if getattr(parameter, "is_flag", False):
                parameter.metavar = ""
        return parameters


class _Command(_BareSwitches, TyperCommand):
    def get_params(self, context: Any) -> Any:
        """Keep `FIRST_PANEL` first. Typer would print the options without a panel above it."""
        parameters = super().get_params(context)
        options = [each for each in parameters if isinstance(each, TyperOption)]
        if any(option.rich_help_panel == FIRST_PANEL for option in options):
            for option in options:
                option.rich_help_panel = option.rich_help_panel or "Other options"
        return parameters


class _Group(_BareSwitches, TyperGroup):
    pass


app = typer.Typer(
    cls=_Group,
    help="Turn agent environments into RL training data.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # Its tracebacks print local variables, keys among them.
    rich_markup_mode="markdown",
)
app.command(cls=_Command)(serve.serve)
app.command(cls=_Command)(rollout.rollout)
app.command(cls=_Command)(view_web_page.view)
app.command(cls=_Command)(report.report)
app.command(cls=_Command)(export.export)
app.command(cls=_Command)(rescore.rescore)
app.command(cls=_Command)(tasks_to_parquet.tasks)
app.command(cls=_Command)(bench.bench)
app.command(cls=_Command)(new_environment.new)
app.command(cls=_Command)(check.check)
app.command(cls=_Command)(doctor.doctor)
app.command("list", cls=_Command)(list_and_prepare.list_environments)
app.command(cls=_Command)(list_and_prepare.prepare)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"forkgym {version('forkgym')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass
