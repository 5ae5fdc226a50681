"""The commands, their flags, and the ways to start them."""

import re
import tomllib

from tests.compatibility.released import ROOT, facts, missing
from tests.servers import convserve


def options_in(help_text):
    """Yields each flag in a `--help` text, then its choices, its default and whether it may be left out."""
    section = help_text.partition("\nOptions:\n")[2].partition("\n\n")[0]
    for entry in re.split(r"\n(?=  -)", section):
        usage, description = [*re.split(r"\s{2,}", entry.strip(), maxsplit=1), ""][:2]
        flags = re.findall(r"(?<!\S)--?[\w-]+", usage)
        name = next(flag for flag in flags if flag.startswith("--"))
        value = usage.rpartition(flags[-1])[2].strip(" <>[]")
        yield f"{name} {'takes a value' if value else 'is a switch'}"
        yield from (f"{name} pairs with {flag}" for flag in flags if flag != name)
        # Typer shows a lone choice in lower case, and a placeholder in capitals or as a type.
        if "|" in value or (value.isalpha() and value.islower() and value not in ("int", "str", "path")):
            yield from (f"{name} accepts {choice}" for choice in value.split("|"))
        notes = "".join(re.findall(r"\[[^\[]*\]$", " ".join(description.split())))
        if default := re.search(r"default: \(?([^;)\]]+)", notes):
            yield f"{name} defaults to {default[1]}"
        if value and "required" not in notes:
            yield f"{name} is optional"


def test_every_command_keeps_its_flags_choices_and_defaults(run):
    observed = []
    for command in dict.fromkeys(fact.partition(":")[0] for fact in facts("commands.txt")):
        result = run(*command.split()[1:], "--help")
        assert result.returncode == 0, result.stderr
        observed += [f"{command}: {option}" for option in options_in(result.stdout)]
    assert missing("commands.txt", observed) == []


def test_python_m_service_is_the_command():
    result = convserve("--version")
    assert result.returncode == 0, result.stderr
    assert re.fullmatch(r"convserve \d+\.\d+\S*\n", result.stdout)


def test_the_package_installs_the_command_and_keeps_its_extras():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["scripts"]["convserve"] == "service.cli:main"
    assert {"gpu", "ray"} <= project["optional-dependencies"].keys()
