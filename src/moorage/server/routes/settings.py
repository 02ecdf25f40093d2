"""The settings that change decisions. They are stored, so every server of a fleet has the same."""

from moorage.formats.bodies import FleetSettings
from moorage.server import settings as server_settings
from moorage.server.http.calls import ADMIN, Call, route


@route("GET /v1/settings", (*ADMIN, "read-only"), FleetSettings)
def settings(call: Call) -> FleetSettings:
    """Show the fleet's settings. One that was never set has its default."""
    return FleetSettings(server_settings.DEFAULTS | call.leader.stored.stored_settings)


@route("PATCH /v1/settings", ADMIN, FleetSettings, body=FleetSettings, idempotency_key=False)
def update_settings(call: Call) -> FleetSettings:
    """Change some, with null for a default. The servers then load the fleet again, as at a restart."""
    changes, stored = call.body.settings, call.leader.stored
    chosen = server_settings.check_fleet(stored.stored_settings | changes)
    stored.save_settings(chosen)
    for key in changes:  # or its own flag would overrule this when it has loaded
        stored.settings.fleet.pop(key, None)
    return settings(call)
