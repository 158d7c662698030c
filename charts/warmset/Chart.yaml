apiVersion: v2
name: warmset
description: Batch inference on Kubernetes that keeps models warm between jobs
type: application
version: 0.1.0
appVersion: 0.1.0
# Each device plugin selects its node's objects by a field of a custom resource.
kubeVersion: ">=1.31.0-0"
