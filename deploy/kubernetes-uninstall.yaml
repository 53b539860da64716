# Removes Selvedge from every node, by replacing its agents with `selvedge uninstall`. Pods that Selvedge attached lose
# their network. See docs/kubernetes.md.
#
#   kubectl apply -f kubernetes-uninstall.yaml
#   kubectl -n kube-system rollout status daemonset/selvedge
#   kubectl delete -f kubernetes-uninstall.yaml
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
rules:
  # To remove Selvedge's annotation and condition.
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: selvedge
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: selvedge
subjects:
  - kind: ServiceAccount
    name: selvedge
    namespace: kube-system
---
# An agent can change only its own Node and that node's Pods, and so can publish only its own WireGuard key. The token of
# a pod names its node.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: selvedge
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [nodes/status, pods/status]
  matchConditions:
    - name: from-an-agents-pod
      expression: >-
        request.userInfo.username == 'system:serviceaccount:kube-system:selvedge' &&
        has(request.userInfo.extra) && 'authentication.kubernetes.io/node-name' in request.userInfo.extra
  validations:
    - expression: >-
        request.userInfo.extra['authentication.kubernetes.io/node-name'][0] ==
        (request.resource.resource == 'nodes' ? request.name : oldObject.spec.nodeName)
      message: a Selvedge agent can change only its own node
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: selvedge
spec:
  policyName: selvedge
  validationActions: [Deny]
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
      serviceAccountName: selvedge
      priorityClassName: system-node-critical
      hostNetwork: true
      hostPID: true
      dnsPolicy: Default
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      containers:
        - name: uninstall
          image: localhost/selvedge:0.1.0
          command: [selvedge, uninstall, --kubernetes]
          envFrom:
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
