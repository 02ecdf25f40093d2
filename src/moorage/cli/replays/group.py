"""`moorage replay`, with all its commands."""

from moorage.cli.replays import replay_jobs, replay_routing
from moorage.cli.replays.replay_placement import app

app.command()(replay_routing.routing)
app.command()(replay_jobs.jobs)
