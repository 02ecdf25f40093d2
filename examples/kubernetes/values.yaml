preempt: true
settings:
  tenants:
    - {name: nlp, guarantee: {gpu: 16}}
    - {name: vision, guarantee: {gpu: 16}}
