# kubectl apply -k deploy/kubernetes; see docs/deployment.md for the image and the join token.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: layerline
resources:
  - namespace.yaml
  - coordinator.yaml
  - worker.yaml
  - worker-cuda.yaml
images: # build and push these yourself
  - { name: layerline-cpu, newName: registry.example.com/layerline-cpu, newTag: 0.1.0 }
  - { name: layerline-cuda, newName: registry.example.com/layerline-cuda, newTag: 0.1.0 }
configMapGenerator:
  - name: fleet
    files: [fleet.yaml]
    options: { disableNameSuffixHash: true } # the coordinator applies an edit without a restart
