apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [valkey.yaml]
patches:
  - target: {kind: Deployment, name: steadygaze}
    patch: |-
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: MEMORY_PASSWORD, valueFrom: {secretKeyRef: {name: steadygaze-memory, key: password}}}
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: STEADYGAZE_MEMORY_URL, value: "redis://:$(MEMORY_PASSWORD)@steadygaze-memory"}
