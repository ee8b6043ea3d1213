apiVersion: v1
kind: Namespace
metadata:
  name: layerline
  labels:
    pod-security.kubernetes.io/enforce: restricted
