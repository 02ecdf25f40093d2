apiVersion: v1
kind: Namespace
metadata:
  name: moorage
  labels: {pod-security.kubernetes.io/enforce: restricted}
