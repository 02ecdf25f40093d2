"""The labels that stand for what a Kubernetes pod has and a workload has no field for.

No label in Kubernetes can equal one of them. They are here because refusals and plans read them too.
"""

NAMESPACE = "@namespace"
HOST_PORT = "hostPort/"  # then `TCP/80`, or `TCP/80/ADDRESS`
CLAIM = "@claim/"  # then its name
PER_NODE = "@per-node"  # on a DaemonSet's pod and a static pod, which no other node takes over
NO_MATCH = "@none"  # on nothing, so a selector that requires it picks nothing

# On nodes.
ATTACH_LIMIT = "@attach-limit/"  # then a CSI driver. Its value is the most volumes of that driver.
OUT_OF_SERVICE = "@out-of-service"  # cordoned or not ready, so that no guarantee counts on it
