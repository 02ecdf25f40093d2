"""The stated limits on size. Input past one is refused before it is expanded or placed."""

NODES = 250_000
WORKLOADS = 2_000_000
GANG = 10_000
DEVICES = 1_024  # GPUs of one node
RESOURCES = 256  # kinds of resource in one fleet
NAME = 253  # characters
LABEL_KEY = 317  # as in Kubernetes: a prefix of 253, a slash and 63 more
TEXT = 1_024  # characters of a label's value, a cached name or a reason
SELECTOR = 8_192  # characters
ITEMS = 256  # labels, taints, rules and the like, on one node or workload
CACHED = 4_096  # cached names of one node

# The largest integer that a float holds exactly. A thousand times it still fits in 64 bits.
AMOUNT = 2**53

METADATA = 4_096  # characters of one value
ARGUMENT = 16_384  # characters of one argument of a command, or of one value of `env`
QUEUED = 100_000  # workloads of one tenant that wait
LISTED = 10_000  # workloads in one heartbeat
ROLLED = 1_000  # nodes of one rolling drain, each step of which is recorded with them all
GATEWAYS = 1_000
DEPLOYMENTS = 10_000
TENANT_DEPLOYMENTS = 1_000
REPLICAS = 1_000  # of one deployment
PRIORITY = 10_000  # either way from 0
SECONDS = 3_650 * 86_400
