"""What is really so: machines and their processes, gateways and their requests, and a bad network."""

from moorage import Node, Traffic

GIB = 2**30
SERVICE = "search"


class Machine:
    """With `agent="runs"` its agent starts and stops things. Otherwise their owners' runtime does."""

    def __init__(self, name, rng, tenant, agent):
        room = {"cpu": rng.choice((8, 12)), "memory": "32Gi", "gpu": rng.choice((2, 4))}
        labels = {"zone": int(name[1:]) % 2}
        self.node = Node(name, tenant=tenant, agent=agent, heartbeat=True, labels=labels, **room)
        self.name, self.has_agent, self.is_listed = name, agent == "runs", agent != "none"
        self.is_on = self.is_connected = True
        self.processes, self.starting = {}, {}  # placements, by id
        self.paused, self.can_pause = set(), True  # ids
        self.tried, self.seen, self.asked = set(), 0, 0

    def beat(self):
        """A heartbeat as it is now, to be delivered at any later time."""
        self.asked += 1
        asked, report = self.asked, {}
        if self.is_listed:
            lists = {"workloads": self.processes, "starting": self.starting, "paused": self.paused}
            report = {key: [f"moorage-{id}" for id in ids] for key, ids in lists.items()}
            report["seen"] = self.seen
        return (
            ("heartbeat", self.name),
            report,
            lambda answer: asked == self.asked and self.act(answer),
        )

    def act(self, assignments):
        if not self.is_on:
            return
        self.seen = assignments.last_change
        for each in assignments.placements:
            if each.state == "reserved" and each.id not in self.tried:
                self.tried.add(each.id)
                self.starting[each.id] = each
            elif each.state == "stopping":
                self.processes.pop(each.id, None)
            elif each.state == "running" and self.can_pause:
                self.paused.discard(each.id)
            elif each.state == "paused" and self.can_pause:
                self.paused.add(each.id)
        self.paused &= self.processes.keys()

    def switch_off(self):
        self.is_on, self.processes, self.starting = False, {}, {}
        self.asked += 1


class Gateway:
    def __init__(self, name):
        self.name, self.workers, self.open = name, [], []  # each is a worker's name and node
        self.seen = self.asked = 0

    def nodes(self):
        return {node for _, node in self.workers + self.open}

    def beat(self):
        self.asked += 1
        asked = self.asked
        traffic = [
            Traffic(*each, self.open.count(each))
            for each in dict.fromkeys(self.workers + self.open)
        ]
        report = {"traffic": traffic, "seen": self.seen}
        call = "gateway_heartbeat", self.name, SERVICE
        return call, report, lambda answer: asked == self.asked and self.act(answer)

    def act(self, service):
        self.workers = [(each.workload, each.node) for each in service.workers]
        self.seen = service.last_change
