{{- $operator := dict "root" $ "component" "operator" }}
{{- $name := include "warmset.name" $operator }}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}-election
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "warmset.labels" $operator | nindent 4 }}
rules:
  # RBAC cannot confine a create to one name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ $name }}]
    verbs: [get, list, watch, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}-election
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "warmset.labels" $operator | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ $name }}-election
subjects:
  - kind: ServiceAccount
    name: {{ $name }}
    namespace: {{ .Release.Namespace }}
