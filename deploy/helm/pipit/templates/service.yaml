apiVersion: v1
kind: Service
metadata:
  name: {{ include "pipit.name" . }}
  labels: {{- include "pipit.labels" . | nindent 4 }}
spec:
  selector: {{- include "pipit.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http, appProtocol: http}
    # The protocol lets a gateway or a mesh balance each call.
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c}
---
# A cluster IP balances connections, and gRPC keeps one. This name resolves to every ready pod, so
# that a client with the round_robin policy, such as pipit_client, balances its own calls.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "pipit.name" . }}-grpc
  labels: {{- include "pipit.labels" . | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "pipit.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c}
