apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: selvedge
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: selvedge
  # A new pod starts beside the old one, so that load balancers' health checks are answered throughout.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 10%
      maxUnavailable: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: selvedge
      {{- with .Values.settings }}
      annotations:
        selvedge/settings-checksum: {{ toJson . | sha256sum | quote }}
      {{- end }}
    spec:
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      serviceAccountName: selvedge
      priorityClassName: system-node-critical
      hostNetwork: true
      # To read the API server's address from the kubelet's kubeconfig. Not needed with SELVEDGE_API_SERVER.
      hostPID: true
      dnsPolicy: Default
      enableServiceLinks: false
      nodeSelector:
        {{- toYaml .Values.nodeSelector | nindent 8 }}
      tolerations:
        {{- toYaml .Values.tolerations | nindent 8 }}
      containers:
        - name: agent
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          command: [selvedge, agent, --kubernetes]
          envFrom:
            {{- if .Values.settings }}
            - configMapRef:
                name: selvedge-values
            {{- end }}
            - configMapRef:
                name: selvedge
                optional: true
          env:
            - name: SELVEDGE_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: SELVEDGE_READY_FILE
              value: /pod/ready
            {{- if .Values.metrics.enabled }}
            # No containerPort is declared, because it would keep a new pod from starting beside the old one.
            - name: SELVEDGE_METRICS_HOST
              valueFrom:
                fieldRef:
                  fieldPath: status.hostIP
            {{- end }}
          startupProbe:
            exec:
              command: [selvedge, ready]
            periodSeconds: 1
            timeoutSeconds: 5
            # The agent is not ready while the API server is down, and a restart would not help.
            failureThreshold: 1000000
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            # The agent enters pods' network namespaces and writes sysctls, which capabilities alone do not allow.
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: pod, mountPath: /pod}
            - {name: state, mountPath: /var/lib/selvedge}
            # The CNI configuration refers to the socket in this directory, so the path must match the host's.
            - {name: run, mountPath: /run/selvedge}
            - {name: cni-conf, mountPath: /etc/cni/net.d}
            - {name: cni-bin, mountPath: /opt/cni/bin}
      volumes:
        - {name: pod, emptyDir: {}}
        - {name: state, hostPath: {path: /var/lib/selvedge, type: DirectoryOrCreate}}
        - {name: run, hostPath: {path: /run/selvedge, type: DirectoryOrCreate}}
        - {name: cni-conf, hostPath: {path: {{ quote .Values.cni.confDir }}, type: DirectoryOrCreate}}
        - {name: cni-bin, hostPath: {path: {{ quote .Values.cni.binDir }}, type: DirectoryOrCreate}}
