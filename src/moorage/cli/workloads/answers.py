"""How refusals and explanations are shown, whether they are a file's or a server's."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from msgspec import structs
from rich.text import Text

from moorage.cli import display
from moorage.model.errors import Refusal
from moorage.model.records import Explanation
from moorage.model.workload import Workload

Refused = tuple[Workload, Refusal]


def refused_members(gang: Sequence[Workload], refusal: Refusal) -> list[Refused]:
    return [(member, _for_member(member, refusal)) for member in gang]


def _for_member(member: Workload, refusal: Refusal) -> Refusal:
    if member.name == refusal.workload:
        return refusal
    message = f"its gang was refused: {refusal.workload} {refusal.message}"
    return structs.replace(refusal, workload=member.name, message=message)


def print_refused(refused: Sequence[Refused], everything: bool) -> None:
    if refused:
        runs = [list(run) for _, run in groupby(refused, lambda refusal: refusal[1].message)]
        shown, hidden = display.head(
            [[refusal] for refusal in refused] if everything else runs, everything
        )
        reasons = ((_names(run), refusal_text(run[0][1])) for run in shown)
        display.print_table(["refused", "why"], reasons, hidden)


def _names(run: Sequence[Refused]) -> str:
    """Of workloads in a row that were refused in the same words."""
    names = [display.name_text(workload) for workload, _ in run]
    return "\n".join(names if len(names) <= 3 else [names[0], f"and {len(names) - 1:,} more"])


def refusal_text(refusal: Refusal) -> Text:
    never = "" if refusal.retryable else ", even on an empty fleet"
    return Text.assemble(refusal.message, " ", (f"[{refusal.code}{never}]", "red"))


def explanation_json(workload: Workload, explanation: Explanation) -> dict[str, Any]:
    placement, refusal = explanation.placement, explanation.refusal
    return {
        **subject_json(workload),
        "node": placement and placement.node,
        "gpus": placement and placement.gpus,
        "refusal": refusal and structs.asdict(refusal),
        "checked": explanation.checked,
        "reasons": explanation.reasons,
        "verdicts": explanation.verdicts,
    }


def print_explanation(workload: Workload, explanation: Explanation, everything: bool) -> None:
    print_subject(workload)
    if placement := explanation.placement:
        devices = f", on GPU {display.devices_text(placement)}" if placement.gpus else ""
        display.say(f"would go to {placement.node}{devices}", "green")
    if explanation.refusal:
        display.console().print(refusal_text(explanation.refusal))
    names: dict[str, list[str]] = {}
    for name, verdict in explanation.verdicts.items():
        names.setdefault(verdict, []).append(name)
    fitting = explanation.checked - sum(explanation.reasons.values())
    rows: list[list[display.Cell]] = []
    for verdict, count in (*explanation.reasons.items(), ("fits", fitting)):
        nodes = names.get(verdict, [])
        listed = nodes if everything or len(nodes) <= 3 else [*nodes[:2], "..."]
        share = display.bar(count / max(explanation.checked, 1))
        rows.append([verdict, f"{count:,}", share, ", ".join(listed)])
    display.print_table(["verdict", ">nodes", "", "which"], rows)


def subject_json(workload: Workload) -> dict[str, Any]:
    return {"workload": workload.name, "tenant": workload.tenant}


def print_subject(workload: Workload) -> None:
    display.say(f"{display.name_text(workload)}: {display.request_text(workload)}", "bold")
