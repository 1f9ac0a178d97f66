apiVersion: v1
kind: Service
metadata:
  name: steadygaze
spec:
  ports:
    - {name: http, port: 8000, targetPort: http}
