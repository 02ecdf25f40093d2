"""`moorage slurm`, with all its commands."""

from moorage.cli.daemons import kube
from moorage.cli.slurm import slurm_drain
from moorage.cli.slurm.slurm import app

for _command in (slurm_drain.drain, slurm_drain.reboot, kube.sync):
    app.command()(_command)
