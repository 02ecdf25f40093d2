# A fleet that churn has left half empty, for moorage plan.
nodes:
  - {name: a, cpu: 32, memory: 128Gi, labels: {zone: x}}
  - {name: b, cpu: 32, memory: 128Gi, gpu: 2, labels: {zone: x}}
  - {name: c, cpu: 32, memory: 128Gi, gpu: 2, labels: {zone: y}}
  - {name: d, cpu: 32, memory: 128Gi, labels: {zone: y}}
workloads:
  - {name: db, node: a, cpu: 8, memory: 64Gi}
  - {name: web-1, node: b, cpu: 4, memory: 8Gi, movable: true}
  - {name: embed, node: b, cpu: 2, memory: 8Gi, gpu: 0.25, movable: true}
  - {name: notebook, node: c, cpu: 4, memory: 16Gi, gpu: 0.5}
  - {name: web-2, node: c, cpu: 4, memory: 8Gi, movable: true}
  - {name: web-3, node: d, cpu: 4, memory: 8Gi, movable: true}
