# Takes Selvedge off every node, by replacing its agents with `selvedge uninstall`. Pods that it attached lose
# their network. See docs/kubernetes.md.
#
#   kubectl apply -f kubernetes-uninstall.yaml
#   kubectl -n kube-system rollout status daemonset/selvedge
#   kubectl delete -f kubernetes-uninstall.yaml
#
# The account and its rights are listed so that the last command removes them too.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: selvedge
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: selvedge
rules: []
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: selvedge
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: selvedge
subjects: []
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: selvedge
  namespace: kube-system
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: selvedge
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 100%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: selvedge
    spec:
      automountServiceAccountToken: false
      priorityClassName: system-node-critical
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      containers:
        - name: uninstall
          image: localhost/selvedge:0.1.0
          command: [selvedge, uninstall]
          env:
            - name: SELVEDGE_READY_FILE
              value: /pod/ready
          startupProbe:
            exec:
              command: [selvedge, ready]
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 120
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: pod, mountPath: /pod}
            - {name: state, mountPath: /var/lib/selvedge}
            - {name: run, mountPath: /run/selvedge}
            - {name: cni-conf, mountPath: /etc/cni/net.d}
            - {name: cni-bin, mountPath: /opt/cni/bin}
      volumes:
        - {name: pod, emptyDir: {}}
        - {name: state, hostPath: {path: /var/lib/selvedge, type: DirectoryOrCreate}}
        - {name: run, hostPath: {path: /run/selvedge, type: DirectoryOrCreate}}
        - {name: cni-conf, hostPath: {path: /etc/cni/net.d, type: DirectoryOrCreate}}
        - {name: cni-bin, hostPath: {path: /opt/cni/bin, type: DirectoryOrCreate}}
