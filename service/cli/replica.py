"""The server of a Ray Serve replica: `convserve serve` on a free loopback port. It ends with the replica."""

import sys

import typer

from gpu.errors import UserError
from gpu.processes import die_with
from service.cli.commands import Models, main
from service.cli.flags import with_settings
from service.cli.serve import run_server
from service.config.settings import FLAGS, Settings, flag_of

# These would change one replica and not the others, or need a port that Ray's proxy does not forward.
_REFUSED = ("model_control", "client_shared_memory", "grpc_port", "tls_cert")
# All requests come through the replica's one Python process. A second worker covers the first's restart.
_WORKERS = 2

commands = typer.Typer(pretty_exceptions_enable=False, rich_markup_mode=None)


@commands.command()
@with_settings([name for name in FLAGS if name not in ("host", "port")])
def serve(settings: Settings, models: Models = None) -> None:
    for name in _REFUSED:
        if (value := getattr(settings, name)) is not None and value is not False:
            raise UserError(f"{flag_of(name)} does not work behind Ray Serve; leave it out")
    own = {"host": "127.0.0.1", "port": 0, "workers": settings.workers or _WORKERS}
    run_server(settings.model_copy(update=own), models)


if __name__ == "__main__":
    die_with(int(sys.argv.pop(1)))
    main(commands)
