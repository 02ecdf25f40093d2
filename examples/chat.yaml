deployments:
  - name: small
    replicas: 2
    workload:
      memory: 500Mi
      service: chat
      port: auto
      command: llama-server -m model.gguf -c 2048 --host ${MOORAGE_ADDRESS} --port ${MOORAGE_PORT}
      metadata: {gateway/models: small}
      grace: 5m
    ready: {path: /health, within: 5m}
