apiVersion: v2
name: neurofed
description: A NeuroFed coordinator, nodes, or both.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
