"""What must hold of deployments at each change record. It shares no code with their controller."""

from collections import Counter, defaultdict

from moorage import DeploymentRecord, NodeState, Placement


def _label(placement, name):
    return placement.request.labels.get(f"moorage/{name}")


class Replicas:
    def __init__(self, addresses):
        self.live, self._records, self._addresses, self._down = {}, {}, addresses, set()

    def take(self, change):
        value = change.value
        if isinstance(value, NodeState):
            (self._down.add if value.status == "down" else self._down.discard)(value.name)
        elif isinstance(value, DeploymentRecord):
            self._records[value.deployment.name] = None if change.gone else value
        elif isinstance(value, Placement):
            old, self.live[value.id] = self.live.get(value.id), value
            if value.state == "ended":
                del self.live[value.id]
            self._check_ports()
            record = self._records.get(_label(value, "deployment"))
            if record and old is None and not value.replaces:
                self._check_surge(record, value)
            elif record and old and old.state == "running" and value.state == "stopping":
                self._check_unavailable(record, old, value)

    def _check_ports(self):
        booked = Counter()
        for own in (placement for placement in self.live.values() if placement.node):
            ports = own.port, own.rank and own.rank.index == 0 and own.rank.port
            booked.update((self._addresses.get(own.node, own.node), port) for port in ports if port)
        assert max(booked.values(), default=1) == 1, f"a port is booked twice: {booked}"

    def _copies(self, record, live):
        """By steady name, each copy's members."""
        slots = defaultdict(lambda: defaultdict(list))
        for own in live.values():
            if _label(own, "deployment") == record.deployment.name:
                slots[_label(own, "replica")][own.gang or own.id].append(own)
        return {name: list(copies.values()) for name, copies in slots.items()}

    def _check_surge(self, record, new):
        """A pair that a drain or a move has made counts as one, or as none once its replacement is lost."""
        names = {own.replaced_by for own in self.live.values() if own.state != "stopping"}
        ran = (own for own in self.live.values() if own.was != "reserved")
        lost = {own.workload for own in ran if own.state == "lost"}

        def counts(first):
            is_leaving = first.state == "stopping" and first.cause != "updated"
            return not (
                is_leaving
                or first.node in self._down
                or first.state == "lost"
                or first.workload in names
                or first.replaced_by in lost
            )

        slots = {
            name: sum(counts(members[0]) for members in copies)
            for name, copies in self._copies(record, self.live).items()
            if any(members[0].state not in ("stopping", "lost") for members in copies)
        }
        assert len(slots) <= record.wanted, "more replicas than are wanted"
        if slots[_label(new, "replica")] > 1:
            extra = sum(max(count - 1, 0) for count in slots.values())
            assert extra <= record.deployment.to_dict()["update"]["surge"], (
                f"surge is passed: {self._describe(record)}"
            )

    def _describe(self, record):
        own = (p for p in self.live.values() if _label(p, "deployment") == record.deployment.name)
        return record.deployment.to_dict()["update"], [
            (p.workload, p.state, p.cause, p.replaces) for p in own
        ]

    def _running(self, record, live):
        size = 2 if "gang" in record.deployment.to_dict() else 1
        return sum(
            any([member.state for member in members] == ["running"] * size for members in copies)
            for copies in self._copies(record, live).values()
        )

    def _check_unavailable(self, record, old, new):
        if new.cause in ("updated", "scaled_down"):
            before, after = (
                self._running(record, live) for live in (self.live | {old.id: old}, self.live)
            )
            allowed = record.deployment.to_dict()["update"]["unavailable"] * (
                new.cause == "updated"
            )
            assert after == before or after >= record.wanted - allowed, (
                f"unavailable is passed: {self._describe(record)}"
            )

    def have_converged(self, running):
        if running != self.live.keys() or not all(_label(p, "replica") for p in self.live.values()):
            return False
        for record in filter(None, self._records.values()):
            slots = self._copies(record, self.live)
            members = [member for copies in slots.values() for own in copies for member in own]
            if not (
                self._running(record, self.live) == record.wanted == sum(map(len, slots.values()))
                and all(_label(member, "revision") == str(record.revision) for member in members)
            ):
                return False
        return True
