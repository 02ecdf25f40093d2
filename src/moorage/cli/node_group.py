"""`moorage node`, with all its commands."""

from moorage.cli.drains import drain, roll
from moorage.cli.nodes.node import app

for _command in (drain.drain, drain.undrain, drain.drained, drain.pick, roll.roll):
    app.command()(_command)
