apiVersion: apps/v1
kind: Deployment
metadata:
  name: steadygaze
spec:
  # A rollout frees a GPU before it needs one, so with one replica it has a gap.
  strategy:
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: steadygaze
          # With a GPU, HTTP and decoding are the limit. So the autoscaler still watches the processors.
          env:
            - {name: STEADYGAZE_WORKERS, value: "4"}
          resources:
            requests: {cpu: "4", memory: 8Gi}
            limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: 1}
