image: localhost/moorage # built from deploy/Dockerfile; name your own copy
imagePullSecrets: []

# One replica leads, and the others stand by.
replicas: 2

# What a pod gives as its schedulerName. The replicas share a Lease of that name.
schedulerName: moorage

strategy: tight # or binpack, spread, least-loaded, score
queueOrder: arrival # or fair
bindTimeout: 600s # how long room is held while volumes bind

# Evict our own pods, by priority and for guarantees. Only then does the account get the right to evict.
preempt: false
victimOrder: fewest # or newest, longest
maxGrace: 10m # the most time that a victim gets to stop

# The settings file. An upgrade that changes it reaches the running pods with no restart, once their
# kubelets have synced the ConfigMap. A guarantee needs preempt.
settings: {}
#  tenants:
#    - {name: research, weight: 2, guarantee: {gpu: 8}, quota: {gpu: 32}}
#  default_quota: {gpu: 4}

# Serves /healthz, /readyz and /metrics.
port: 7449

# The name of a Secret with the key `token`. With it, that port also serves a read-only dashboard.
dashboardSecret: ""

resources:
  requests: {cpu: 200m, memory: 512Mi}
nodeSelector: {}
tolerations: []
priorityClassName: ""
podAnnotations: {}
