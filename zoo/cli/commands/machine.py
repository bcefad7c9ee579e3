"""`zoo list` and `zoo doctor`: what can be run here."""

from typing import Annotated

from typer import Option

from zoo.cli.commands.options import (
    Device,
    Json,
)


def list_recipes(as_json: Json = False) -> None:
    """List the recipes, and the short names of models."""
    from zoo.cli.listing import list_command

    list_command(as_json)


def doctor(
    devices: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Test and time the exchanges between so many devices."),
    ] = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Test the devices, and say how to mend what is missing.

    zoo doctor
    zoo doctor --devices 2
    """
    from zoo.cli.doctor import doctor_command

    doctor_command(devices, device, as_json)
