"""`moorage serve`, `backup` and `restore`. The server's libraries are loaded only when it runs."""

from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from moorage.cli import display, options
from moorage.store import backup as backups
from moorage.store import open_store
from moorage.store.base import Snapshot, StoreRefused

Db = Annotated[
    str | None,
    Option(
        metavar="FILE_OR_URL",
        envvar="MOORAGE_DB",
        help="An SQLite file (moorage.db), or a postgresql:// URL.",
    ),
]


def serve(
    db: Db = None,
    listen: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Default: 127.0.0.1:7447.")
    ] = None,
    settings: Annotated[
        Path | None, Option(metavar="FILE", help="A YAML file of settings.")
    ] = None,
    advertise: Annotated[
        str | None, Option(metavar="URL", help="How other servers reach this one.")
    ] = None,
    tls_cert: Annotated[str | None, Option(metavar="FILE", help="A PEM certificate chain.")] = None,
    tls_key: Annotated[str | None, Option(metavar="FILE", help="Its private key.")] = None,
    strategy: Annotated[str | None, Option(metavar="NAME", help="A built-in strategy.")] = None,
    profile: options.ProfileName = None,
    queue_order: Annotated[
        str | None, Option(metavar="ORDER", help="arrival (the default) or fair.")
    ] = None,
    queue_aging: Annotated[
        str | None,
        Option(
            metavar="TIME",
            help="A wait this long sets quota aside, and under fair goes first (2d).",
        ),
    ] = None,
    usage_half_life: Annotated[
        str | None, Option(metavar="TIME", help="Of a tenant's recent use, under fair (7d).")
    ] = None,
    victim_order: Annotated[
        str | None,
        Option(metavar="ORDER", help="Preempt the newest (the default), longest or fewest."),
    ] = None,
    max_grace: Annotated[
        str | None, Option(metavar="TIME", help="The most that a victim gets to stop (10m).")
    ] = None,
    default_quota: Annotated[
        list[str] | None, Option(metavar="RESOURCE=AMOUNT", help="For tenants that were never set.")
    ] = None,
    declared_tenants_only: Annotated[
        bool | None,
        Option("--declared-tenants-only/--any-tenant", help="Refuse tenants that were never set."),
    ] = None,
    slurm: Annotated[
        str | None, Option(metavar="URL", help="Drain in Slurm too: slurmrestd's, or scontrol.")
    ] = None,
    slurm_token_file: Annotated[str | None, Option(metavar="FILE", help="A JWT for it.")] = None,
    kubeconfig: Annotated[
        str | None, Option(metavar="FILE", help="Drain in Kubernetes too. Or in-cluster.")
    ] = None,
    new_admin_token: Annotated[
        bool,
        Option(
            "--new-admin-token", help="Make another administrator's token, for one that is lost."
        ),
    ] = False,
) -> None:
    """Keep a fleet in a store, and serve it over HTTP."""
    from moorage.cli.daemons import logs
    from moorage.server import serving
    from moorage.server.settings import settings as read_settings

    flags = {
        "db": db,
        "listen": listen,
        "advertise": advertise,
        "tls_cert": tls_cert,
        "tls_key": tls_key,
        "slurm": slurm,
        "slurm_token_file": slurm_token_file,
        "kubeconfig": kubeconfig,
        "strategy": strategy,
        "profile": profile,
        "queue_order": queue_order,
        "queue_aging": queue_aging,
        "usage_half_life": usage_half_life,
        "victim_order": victim_order,
        "max_grace": max_grace,
        "default_quota": options.pairs("--default-quota", default_quota) or None,
        "declared_tenants_only": declared_tenants_only,
    }
    chosen = read_settings(settings, flags)
    secret = options.secret_in("MOORAGE_TOKEN")
    logs.as_json()
    # A token in the environment may be a tenant's, so it is never promoted later on.
    serving.serve(chosen, None if new_admin_token else secret, new_admin=new_admin_token)


def backup(
    file: Annotated[Path, Argument(help="The backup to write.")],
    db: Db = None,
    as_json: options.AsJson = False,
) -> None:
    """Save a store to one file, even while it is in use."""
    with closing(open_store(db or "moorage.db")) as store:
        _report(backups.back_up(store, file), f"saved to {file}", as_json)


def restore(
    file: Annotated[Path, Argument(help="A file from moorage backup.")],
    db: Db = None,
    keep_numbers: Annotated[
        bool,
        Option(
            "--keep-numbers", help="The old server stopped before the backup: carry on its events."
        ),
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """Fill a new store, of either kind, from a backup."""
    from moorage.server.leadership.stored_state import StoredState
    from moorage.server.settings import Settings

    def check(snapshot: Snapshot) -> None:
        try:
            StoredState(Settings(), snapshot)
        except StoreRefused as error:
            raise StoreRefused(f"{file}: {error}; nothing was restored") from None

    with closing(open_store(db or "moorage.db")) as store:
        restored = backups.restore(store, file, keep_numbers=keep_numbers, check=check)
        _report(restored, f"restored to {store.name}", as_json)


def _report(snapshot: Snapshot, done: str, as_json: bool) -> None:
    kinds = Counter(row.kind for row in snapshot.rows if row.expires is None)
    counts = {f"{kind}s": kinds[kind] for kind in ("node", "workload", "tenant", "token")}
    if as_json:
        display.print_json(counts | {"last_change": snapshot.last})
    else:
        display.say(f"{', '.join(f'{kind}: {count:,}' for kind, count in counts.items())}; {done}")
