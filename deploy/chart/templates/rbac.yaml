apiVersion: v1
kind: ServiceAccount
metadata:
  name: selvedge
  namespace: {{ .Release.Namespace }}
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
    namespace: {{ .Release.Namespace }}
