# Made from deploy/helm by `make daemonset`. Set `image`, and remove `runtimeClassName` where
# NVIDIA's runtime is the default.
---
# Source: tailcause/templates/daemonset.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: "tailcause"
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: "tailcause"}
  template:
    metadata:
      labels: {app.kubernetes.io/name: "tailcause"}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9477"}
    spec:
      hostPID: true
      automountServiceAccountToken: false
      enableServiceLinks: false # a Service's variables could be taken for the agent's options
      runtimeClassName: nvidia
      nodeSelector:
        nvidia.com/gpu.present: "true"
      tolerations:
      - key: nvidia.com/gpu
        operator: Exists
      - key: tailcause/interference
        operator: Exists
      containers:
        - name: tailcause
          image: "tailcause:latest"
          imagePullPolicy: IfNotPresent
          args:
            - watch
            - --json
            - --listen=0.0.0.0:9477
            - --anonymous-metrics
            - --output=/var/lib/tailcause
            - --max-disk-mb=1000
          env:
            - name: TAILCAUSE_HOST
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          ports:
            - {name: metrics, containerPort: 9477}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 24
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 20
            timeoutSeconds: 5
          resources:
            limits:
              cpu: "1"
              memory: 512Mi
            requests:
              cpu: 50m
              memory: 200Mi
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            appArmorProfile: {type: Unconfined} # the default one forbids reading other pods' /proc
            capabilities:
              drop: [ALL]
              add:
                - BPF
                - PERFMON
                - SYS_PTRACE
                - DAC_OVERRIDE
                - SYS_ADMIN # only for the CUDA and NCCL probes
          volumeMounts:
            - {name: cgroups, mountPath: /host/cgroup, readOnly: true}
            - {name: pod-names, mountPath: /var/log/pods, readOnly: true}
            - {name: recordings, mountPath: /var/lib/tailcause}
      volumes:
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup}}
        - {name: pod-names, hostPath: {path: /var/log/pods}}
        - {name: recordings, hostPath: {path: "/var/lib/tailcause", type: DirectoryOrCreate}}
