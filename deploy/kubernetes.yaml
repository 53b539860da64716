# Selvedge as a cluster's pod network and service proxy. See docs/kubernetes.md.
#
# Flags go in the optional ConfigMap kube-system/selvedge, as SELVEDGE_SOME_FLAG, so this file can be applied
# as it is. scripts/render-manifest generates it from deploy/chart.
---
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
  - apiGroups: [""]
    resources: [nodes, services]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  # To reject traffic to unallocated service addresses.
  - apiGroups: [networking.k8s.io]
    resources: [servicecidrs]
    verbs: [list, watch]
  # Network policy. Pods and Namespaces are followed only while the cluster has a policy.
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list, watch]
  - apiGroups: [policy.networking.k8s.io]
    resources: [clusternetworkpolicies]
    verbs: [list, watch]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [clusternetworkpolicies.policy.networking.k8s.io]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [pods, namespaces]
    verbs: [list, watch]
  # To tell other nodes a new pod's addresses before its containers start, while the cluster has a policy.
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  # For the NetworkUnavailable condition, and the annotation that publishes the node's overlay settings.
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  # To report the problems of Services and policies.
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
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
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: selvedge
  namespace: kube-system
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
    spec:
      serviceAccountName: selvedge
      priorityClassName: system-node-critical
      hostNetwork: true
      # To read the API server's address from the kubelet's kubeconfig. Not needed with SELVEDGE_API_SERVER.
      hostPID: true
      dnsPolicy: Default
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      containers:
        - name: agent
          image: "localhost/selvedge:0.1.0"
          command: [selvedge, agent, --kubernetes]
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
            # No containerPort is declared, because it would keep a new pod from starting beside the old one.
            - name: SELVEDGE_METRICS_HOST
              valueFrom:
                fieldRef:
                  fieldPath: status.hostIP
          startupProbe:
            exec:
              command: [selvedge, ready]
            periodSeconds: 1
            timeoutSeconds: 5
            # The agent is not ready while the API server is down, and a restart would not help.
            failureThreshold: 1000000
          resources:
            requests:
              cpu: 20m
              memory: 48Mi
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
        - {name: cni-conf, hostPath: {path: "/etc/cni/net.d", type: DirectoryOrCreate}}
        - {name: cni-bin, hostPath: {path: "/opt/cni/bin", type: DirectoryOrCreate}}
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
