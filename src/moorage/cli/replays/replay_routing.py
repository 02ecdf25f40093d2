"""`moorage replay routing`."""

from pathlib import Path
from typing import Annotated

from msgspec import structs
from typer import Argument, Option

from moorage.cli import display, options
from moorage.formats.requests_file import read_requests
from moorage.model import fields
from moorage.model.errors import InvalidInput
from moorage.replay import plot as plotting
from moorage.replay import routing as replaying
from moorage.replay.routing import Model
from moorage.routing.router import POLICIES
from moorage.routing.worker import MAX_BLOCKS

# A trace has no devices.
COMPARED = tuple(policy for policy in POLICIES if policy != "device-aware")

_MODEL = Model()


def routing(
    trace: Annotated[Path, Argument(metavar="TRACE", help="JSON lines, in the Mooncake format.")],
    policy: Annotated[
        list[str] | None, Option(metavar="NAME", help=f"Repeat it. Default: {', '.join(COMPARED)}.")
    ] = None,
    workers: Annotated[int, Option(min=1, max=1_000)] = _MODEL.workers,
    cache_blocks: Annotated[
        int, Option(min=0, max=MAX_BLOCKS, help="Of each worker.")
    ] = _MODEL.cache_blocks,
    block_tokens: Annotated[
        int, Option(min=1, help="As the trace has them.")
    ] = _MODEL.block_tokens,
    prefill: Annotated[
        int, Option(min=1, help="Tokens a second, on each worker.")
    ] = _MODEL.prefill_tokens_per_second,
    decode: Annotated[
        int, Option(min=0, help="Milliseconds for a token.")
    ] = _MODEL.decode_ms_per_token,
    rate: Annotated[float, Option(help="Times the trace's rate of arrival.")] = _MODEL.rate,
    failing: Annotated[int, Option(min=0, help="Workers that fail every request at once.")] = 0,
    slow: Annotated[int, Option(min=0, help="Workers that are slower, by --slowdown.")] = 0,
    slowdown: Annotated[float, Option(help="Times as long, for all work.")] = _MODEL.slowdown,
    prefillers: Annotated[int, Option(min=0, help="Workers that only prefill, for the rest.")] = 0,
    gateways: Annotated[int, Option(min=1, max=100, help="Each gets requests at random.")] = 1,
    cache_events: Annotated[
        bool, Option("--cache-events", help="Gateways follow the caches, and do not estimate.")
    ] = False,
    restart: Annotated[bool, Option("--restart", help="One gateway, halfway through.")] = False,
    seed: Annotated[int, Option(help="For the policies that draw.")] = 0,
    plot: options.Plot = None,
    as_json: options.AsJson = False,
) -> None:
    """Replay LLM requests on modelled workers, and compare the routing policies."""
    if not 1e-6 <= rate <= 1e6:
        raise InvalidInput("must be from a millionth to a million", ("--rate",))
    if not 1 <= slowdown <= 1_000:
        raise InvalidInput("must be from 1 to 1,000", ("--slowdown",))
    for flag, some in (("--failing", failing), ("--slow", slow), ("--prefillers", prefillers)):
        if some >= workers:
            raise InvalidInput("must be fewer than --workers", (flag,))
    if plot is not None:
        plotting.check(plot)
    names = options.names(policy or COMPARED)
    policies = [fields.field("--policy", fields.choice, name, POLICIES, "policy") for name in names]
    model = Model(
        workers=workers,
        cache_blocks=cache_blocks,
        block_tokens=block_tokens,
        prefill_tokens_per_second=prefill,
        decode_ms_per_token=decode,
        rate=rate,
        failing=failing,
        slow=slow,
        slowdown=slowdown,
        prefillers=prefillers,
        gateways=gateways,
        cache_events=cache_events,
        restart=restart,
    )
    requests = read_requests(trace, block_tokens)
    outcomes = {policy: replaying.run(requests, model, policy, seed) for policy in policies}
    pooled = replaying.pooled_hit_rate(requests, model)

    if plot is not None:
        plotting.draw_routing(plot, outcomes, pooled)
    if as_json:
        results = [
            {"policy": name} | {k: v for k, v in structs.asdict(item).items() if k != "curve"}
            for name, item in outcomes.items()
        ]
        method = {"requests": len(requests), **structs.asdict(model), "seed": seed}
        return display.print_json(method | {"pooled_hit_rate": pooled, "policies": results})
    display.say(f"{len(requests):,} requests on {workers:,} modelled workers")
    display.say(f"one pooled cache would hit {pooled:.1f}% of the blocks\n")
    rows = (
        [
            name,
            f"{item.hit_rate:.1f}%",
            f"{item.busiest:.2f}",
            *(
                f"{s:,.2f}s"
                for s in (item.first_token_mean, item.first_token_p50, item.first_token_p99)
            ),
            *([f"{item.failed:.2f}%"] if failing else []),
            *([f"{item.split:.0f}%"] if prefillers else []),
        ]
        for name, item in sorted(outcomes.items(), key=lambda pair: -pair[1].hit_rate)
    )
    headings = ["policy", ">hit rate", ">busiest\nover mean", ">first token\nmean", ">p50", ">p99"]
    headings += [">failed"] * bool(failing) + [">split"] * bool(prefillers)
    return display.print_table(headings, rows)
