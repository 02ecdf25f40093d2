# A training job of two nodes in one rack. Kueue's label and annotations need no Kueue.
apiVersion: batch/v1
kind: Job
metadata: {name: train}
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  podFailurePolicy:  # a preemption is no failure of the job
    rules: [{action: Ignore, onPodConditions: [{type: DisruptionTarget}]}]
  template:
    metadata:
      labels: {kueue.x-k8s.io/pod-group-name: train}
      annotations:
        kueue.x-k8s.io/pod-group-total-count: "2"
        kueue.x-k8s.io/podset-required-topology: rack
    spec:
      schedulerName: moorage
      restartPolicy: Never
      terminationGracePeriodSeconds: 120  # to save a checkpoint
      containers:
        - name: trainer
          image: localhost/trainer
          resources: {limits: {nvidia.com/gpu: 8}}
