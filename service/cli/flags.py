"""Command-line flags, made from the settings so that each is defined once."""

import inspect
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from service.config.settings import Settings, flag_of, load_settings

_LISTED = {"deny": "NAME", "load_model": "NAME", "shape": "CxHxW"}
Command = Callable[..., None]


def with_settings(names: Collection[str]) -> Callable[[Command], Command]:
    """Replaces a command's `settings` parameter with `--config` and a flag for each of `names`."""

    def decorate(command: Command) -> Command:
        def run(config: Path | None, **arguments: Any) -> None:
            flags = {name: arguments.pop(name) for name in names}
            command(settings=load_settings(flags, os.environ, config), **arguments)

        own = [
            parameter
            for name, parameter in inspect.signature(command).parameters.items()
            if name != "settings"
        ]
        config = _parameter("config", Path, typer.Option(metavar="FILE", help="A TOML file of settings."))
        run.__signature__ = inspect.Signature([*own, config, *map(_flag, names)])  # type: ignore[attr-defined]
        run.__name__, run.__doc__, run.__annotations__ = command.__name__, command.__doc__, {}
        return run

    return decorate


def _flag(name: str) -> inspect.Parameter:
    """Makes the option for one setting. It is text, and None if absent, since `Settings` checks the value and
    knows the default."""
    field = Settings.model_fields[name]
    flag = flag_of(name)
    if field.annotation is bool:
        return _parameter(name, bool, typer.Option(f"{flag}/--no-{flag[2:]}", help=field.description))
    if get_origin(field.annotation) is tuple:
        return _parameter(name, list[str], typer.Option(flag, metavar=_LISTED[name], help=field.description))
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    default = False if field.default_factory or field.default is None else str(field.default)
    metavar = "|".join(choices) or name.rpartition("_")[2].upper()
    option = typer.Option(
        flag,
        metavar=metavar,
        help=field.description,
        show_default=default,
        autocompletion=(lambda: list(choices)) if choices else None,
    )
    return _parameter(name, str, option)


def _parameter(name: str, kind: Any, option: Any) -> inspect.Parameter:
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option]
    )
