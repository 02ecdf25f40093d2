"""A proxy's handler that stops each case after its own number of writes.

A case is a namespace, with the objects outside namespaces that are named `CASE.NAME`. A write counts if the
API server accepts it. Leases, events, a group's status and the cause why a pod waits are not counted:
timers write them, in no fixed number.
"""

import json
import re
import threading
from collections import defaultdict
from contextlib import closing, suppress

_WRITE = re.compile(
    r"/(?:namespaces/(?P<case>[^/]+)|persistentvolumes/(?P<owner>[^.]+)\.)(?P<rest>.*)"
)
_EXPIRED = {"type": "ERROR", "object": {"code": 410, "message": "too old resource version"}}


def case_of(item):
    own = item["metadata"]
    keeper = item.get("spec", {}).get("claimRef", own)
    return keeper.get("namespace") or own.get("name", "").partition(".")[0]


class Gate:
    """`stops` has, by case, the write that is the last to land. Its answer is held, as are later writes.

    From that write on, the watches show nothing of that case.
    """

    def __init__(self, stops=None):
        self.writes = defaultdict(list)  # by case
        self._stops, self._unseen = dict(stops or {}), set()
        self._lock = threading.Lock()  # writes land one at a time
        self._watches, self._watch_lock = set(), threading.Lock()
        self._released, self._may_read = threading.Event(), threading.Event()
        self._may_read.set()
        self._is_closed = False
        self.is_listing = threading.Event()  # since the watches were cut

    def is_stopped(self, case):
        with self._lock:
            return len(self.writes[case]) == self._stops.get(case)

    def count(self):
        with self._lock:
            return sum(map(len, self.writes.values()))

    def close(self):
        """No write lands after this."""
        with self._lock:
            self._is_closed = True
        self._released.set()
        self._may_read.set()

    def cut_watches(self):
        """The scheduler must list again, and gets no answer until `let_list`."""
        self._may_read.clear()
        with self._watch_lock:
            for caller in self._watches:
                with suppress(OSError, ValueError):
                    caller.wfile.write(json.dumps(_EXPIRED).encode() + b"\n")
            self._watches.clear()

    def lose_answers(self):
        """An odd write gets a 504, and an even one a closed connection. The writes that were held land."""
        with self._lock:
            self._stops.clear()
        self._released.set()

    def let_list(self):
        self._unseen.clear()
        self._may_read.set()

    def __call__(self, request, http, caller):
        path, query = request.url.path, request.url.params
        if "watch" in query:
            self._watch(request, http, caller)
        elif request.method == "GET":
            if "limit" in query and not self._may_read.is_set():
                self.is_listing.set()
                self._may_read.wait()
            answer = http.send(request)
            caller.answer(answer.status_code, answer.content)
        elif path.endswith("/events"):
            caller.answer(201, b"{}")  # they would only have to be deleted again
        else:
            self._write(request, http, caller)

    def _write(self, request, http, caller):
        match = _WRITE.search(request.url.path)
        case, what = match["case"] or match["owner"], _name_of(request, match["rest"])
        while True:
            with self._lock:
                if self._is_closed:
                    return
                writes, stop = self.writes[case], self._stops.get(case)
                if not (what and len(writes) == stop):
                    is_last = bool(what) and len(writes) + 1 == stop
                    with self._watch_lock:  # no watch may show it before we know if it is the last
                        answer = http.send(request)
                        if is_last := is_last and answer.is_success:
                            self._unseen.add(case)
                    if what and answer.is_success:
                        writes.append(what)
                    break
            self._released.wait()
        if not is_last:
            caller.answer(answer.status_code, answer.content)
        elif self._released.wait() and stop % 2:
            caller.answer(504, b'{"message": "no answer"}')

    def _watch(self, request, http, caller):
        with closing(http.send(request, stream=True)) as answer:
            with self._watch_lock:
                caller.answer(answer.status_code)
                self._watches.add(caller)
            for line in answer.iter_lines():
                case = case_of({"metadata": {}} | json.loads(line).get("object", {}))
                with self._watch_lock:
                    if caller not in self._watches:
                        return
                    if case not in self._unseen:
                        caller.wfile.write(line.encode() + b"\n")


def _name_of(request, rest):
    """None for a write that is not counted."""
    if rest.startswith(("/leases", "/podgroups")) or b'"Unschedulable"' in request.content:
        return None
    marks = "nominatedNodeName", "DisruptionTarget", "finalizers", "claimRef", "selected-node"
    said = [mark for mark in marks if mark.encode() in request.content]
    return " ".join([rest.lstrip("/"), *said, *request.url.params])
