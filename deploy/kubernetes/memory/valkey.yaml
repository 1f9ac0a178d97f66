apiVersion: apps/v1
kind: Deployment
metadata:
  name: steadygaze-memory
spec:
  selector:
    matchLabels: &labels {app.kubernetes.io/name: steadygaze-memory}
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: valkey
          image: valkey/valkey:8.1
          command: [valkey-server, --save, "", --requirepass, $(PASSWORD)]
          env:
            - {name: PASSWORD, valueFrom: {secretKeyRef: {name: steadygaze-memory, key: password}}}
          ports:
            - {name: redis, containerPort: 6379}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 512Mi}
          readinessProbe:
            tcpSocket: {port: redis}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
---
apiVersion: v1
kind: Service
metadata:
  name: steadygaze-memory
spec:
  selector: {app.kubernetes.io/name: steadygaze-memory}
  ports:
    - {name: redis, port: 6379}
