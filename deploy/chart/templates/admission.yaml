{{- if .Values.admissionPolicy -}}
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
        request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:selvedge' &&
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
{{- end }}
