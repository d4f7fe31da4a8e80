# A router, two replicas, and Valkey as their shared tier. They need the Secret `warmturn`, and the
# image in a registry of your own. See docs/guides/deployment.md.
apiVersion: v1
kind: Service
metadata: {name: warmturn}
spec:
  selector: {app: warmturn-router}
  ports: [{name: http, port: 8000}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: warmturn-router}
spec:
  replicas: 1
  selector: {matchLabels: {app: warmturn-router}}
  template:
    metadata: {labels: {app: warmturn-router}}
    spec:
      terminationGracePeriodSeconds: 90
      securityContext: {runAsNonRoot: true}
      containers:
        - name: router
          image: registry.example.org/warmturn:0.1.0
          args: [route, "--replica=dns+http://warmturn-replicas:8000", --log-format=json]
          envFrom: [{secretRef: {name: warmturn}}]
          ports: [{name: http, containerPort: 8000}]
          resources: {requests: {cpu: "1", memory: 2Gi}, limits: {memory: 2Gi}}
          # Its /health is 503 while no replica is up, which a restart would not mend.
          readinessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 5, timeoutSeconds: 5}
          lifecycle: {preStop: {exec: {command: [sleep, "5"]}}}
---
# It is headless, so that its name has the address of each replica that is ready.
apiVersion: v1
kind: Service
metadata: {name: warmturn-replicas}
spec:
  clusterIP: None
  selector: {app: warmturn-replica}
  ports: [{name: http, port: 8000}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: warmturn-replica}
spec:
  replicas: 2
  strategy: {rollingUpdate: {maxUnavailable: 0, maxSurge: 1}}
  selector: {matchLabels: {app: warmturn-replica}}
  template:
    metadata: {labels: {app: warmturn-replica}}
    spec:
      terminationGracePeriodSeconds: 90
      securityContext: {runAsNonRoot: true}
      containers:
        - name: replica
          image: registry.example.org/warmturn:0.1.0
          args: [serve, HuggingFaceTB/SmolLM2-135M-Instruct, --log-format=json]
          envFrom: [{secretRef: {name: warmturn}}]
          env:
            - {name: WARMTURN_REMOTE_CACHE, value: "redis://:$(VALKEY_PASSWORD)@warmturn-valkey:6379"}
          ports: [{name: http, containerPort: 8000}]
          # The number of threads and the size of the KV cache follow these limits.
          resources: {limits: {cpu: "4", memory: 8Gi}}
          volumeMounts: [{name: models, mountPath: /data}]
          # /health is 503 while the model is downloaded and loaded, which may take 30 minutes.
          startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 5, failureThreshold: 360}
          readinessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 20, timeoutSeconds: 10}
          # The router has this long to stop sending requests here.
          lifecycle: {preStop: {exec: {command: [sleep, "5"]}}}
      volumes: [{name: models, emptyDir: {}}]
---
apiVersion: v1
kind: Service
metadata: {name: warmturn-valkey}
spec:
  selector: {app: warmturn-valkey}
  ports: [{name: valkey, port: 6379}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: warmturn-valkey}
spec:
  selector: {matchLabels: {app: warmturn-valkey}}
  template:
    metadata: {labels: {app: warmturn-valkey}}
    spec:
      containers:
        - name: valkey
          image: valkey/valkey:8
          args: [valkey-server, --requirepass, $(VALKEY_PASSWORD), --save, "",
                 --maxmemory, 4gb, --maxmemory-policy, allkeys-lru]
          env:
            - {name: VALKEY_PASSWORD, valueFrom: {secretKeyRef: {name: warmturn, key: VALKEY_PASSWORD}}}
          ports: [{name: valkey, containerPort: 6379}]
          resources: {requests: {cpu: 500m, memory: 5Gi}, limits: {memory: 5Gi}}
