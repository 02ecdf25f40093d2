"""What the API server holds of each small cluster, kept current by watches."""

from collections import defaultdict
from contextlib import ExitStack, contextmanager

from tests.kube.cluster import path_to
from tests.kube.generated.draft import cluster_of
from tests.kube.objects import DEVICES, SELECTED_NODE, STORAGE
from tests.kube.stand_ins import watching

VOLUME_CLAIM = "PersistentVolumeClaim"
LISTED = {
    "v1": ("Node", "Pod", "Namespace", VOLUME_CLAIM, "PersistentVolume"),
    STORAGE: ("StorageClass", "CSINode", "CSIDriver", "CSIStorageCapacity"),
    DEVICES: ("DeviceClass", "ResourceSlice", "ResourceClaim", "ResourceClaimTemplate"),
}


def key_of(item):
    """Within a small cluster no name is in both namespaces."""
    return item["kind"], item["metadata"]["name"]


def _version(item):
    return int(item["metadata"]["resourceVersion"])


def is_selected(claim):
    return SELECTED_NODE in claim["metadata"].get("annotations", {})


class Objects(dict):
    """Of one small cluster, by kind and name."""

    def of_kind(self, kind):
        return [item for item in list(self.values()) if item["kind"] == kind]

    def has_seen(self, stored):
        seen = self.get(key_of(stored))
        return seen is not None and _version(seen) >= _version(stored)

    def volume_claims(self, pod):
        """With `None` for one that its controller has yet to make."""
        names = (
            volume["persistentVolumeClaim"]["claimName"]
            if "persistentVolumeClaim" in volume
            else f"{pod['metadata']['name']}-{volume['name']}"
            for volume in pod["spec"].get("volumes", ())
        )
        return [self.get((VOLUME_CLAIM, name)) for name in names]

    def resource_claims(self, pod):
        made = pod["status"].get("resourceClaimStatuses", ())
        entries = {
            entry["name"]: entry for entry in (*pod["spec"].get("resourceClaims", ()), *made)
        }
        return [self.get(("ResourceClaim", e.get("resourceClaimName"))) for e in entries.values()]

    def unsettled(self):
        """The objects to which a controller is about to do something that a scheduler would heed."""
        pods = [pod for pod in self.of_kind("Pod") if pod["status"]["phase"] != "Succeeded"]
        uids = {pod["metadata"]["uid"] for pod in pods}
        for pod in pods:
            if None in self.volume_claims(pod) + self.resource_claims(pod):
                yield key_of(pod)
        for volume in self.of_kind("PersistentVolume"):
            if volume["status"]["phase"] == "Pending":
                yield key_of(volume)
            claim = self.get((VOLUME_CLAIM, volume["spec"].get("claimRef", {}).get("name")))
            if claim and claim["status"]["phase"] != "Bound":
                yield key_of(claim)
        for claim in self.of_kind("ResourceClaim"):
            users = {user["uid"] for user in claim["status"].get("reservedFor", ())}
            if users - uids:
                yield key_of(claim)


@contextmanager
def watched(cluster):
    """Yields the `Objects` of each small cluster, by its name."""
    clusters = defaultdict(Objects)

    def on_change(item, is_gone):
        objects = clusters[cluster_of(item)]
        if is_gone:
            objects.pop(key_of(item), None)
        else:
            item["metadata"].pop("managedFields", None)  # as kubectl does
            objects[key_of(item)] = item

    with ExitStack() as stack:
        for version, kinds in LISTED.items():
            for kind in kinds:
                stack.enter_context(watching(cluster, path_to(version, kind), on_change))
        yield clusters
