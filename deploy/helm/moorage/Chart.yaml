apiVersion: v2
name: moorage
description: A Kubernetes scheduler for ordinary charts and for GPU jobs
type: application
version: 0.2.0
appVersion: 0.2.0
