# The fields of other projects' resources that a scheduler reads or writes. The API server drops any other,
# so a misspelt field in a status does not survive.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: podgroups.scheduling.x-k8s.io
spec:
  group: scheduling.x-k8s.io
  scope: Namespaced
  names: {kind: PodGroup, plural: podgroups}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              properties:
                minMember: {type: integer}
                minResources: {type: object, additionalProperties: {x-kubernetes-int-or-string: true}}
                scheduleTimeoutSeconds: {type: integer}
            status:
              type: object
              properties:
                phase: {type: string, enum: [Pending, Scheduling, Running, Finished, Failed, Unknown]}
                running: {type: integer}
                succeeded: {type: integer}
                failed: {type: integer}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: podgroups.scheduling.volcano.sh
spec:
  group: scheduling.volcano.sh
  scope: Namespaced
  names: {kind: PodGroup, plural: podgroups}
  versions:
    - name: v1beta1
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              properties:
                minMember: {type: integer}
                minTaskMember: {type: object, additionalProperties: {type: integer}}
                minResources: {type: object, additionalProperties: {x-kubernetes-int-or-string: true}}
                queue: {type: string, default: default}
                priorityClassName: {type: string}
                networkTopology:
                  type: object
                  properties:
                    mode: {type: string, enum: [hard, soft]}
                    highestTierAllowed: {type: integer}
                    highestTierName: {type: string}
                subGroupPolicy:
                  type: array
                  items: {type: object, x-kubernetes-preserve-unknown-fields: true}
            status:
              type: object
              properties:
                phase: {type: string, enum: [Pending, Inqueue, Running, Completed, Unknown]}
                running: {type: integer}
                succeeded: {type: integer}
                failed: {type: integer}
                conditions:
                  type: array
                  items:
                    type: object
                    properties:
                      type: {type: string}
                      status: {type: string}
                      reason: {type: string}
                      message: {type: string}
                      transitionID: {type: string}
                      lastTransitionTime: {type: string, format: date-time}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: leaderworkersets.leaderworkerset.x-k8s.io
spec:
  group: leaderworkerset.x-k8s.io
  scope: Namespaced
  names: {kind: LeaderWorkerSet, plural: leaderworkersets}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              properties:
                replicas: {type: integer, default: 1}
                startupPolicy: {type: string, enum: [LeaderCreated, LeaderReady], default: LeaderCreated}
                leaderWorkerTemplate:
                  type: object
                  required: [workerTemplate]
                  properties:
                    size: {type: integer, default: 1}
                    leaderTemplate: {type: object, x-kubernetes-preserve-unknown-fields: true}
                    workerTemplate: {type: object, x-kubernetes-preserve-unknown-fields: true}
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
