{{- $self := dict "root" $ "component" "test" }}
{{- $name := include "warmset.name" $self }}
{{- with .Values.test }}
{{- $args := list "self-test" (print "--model=" .model) (print "--timeout-seconds=" (int .timeoutSeconds)) }}
apiVersion: v1
kind: Pod
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace }}
  labels:
    {{- include "warmset.labels" $self | nindent 4 }}
  annotations:
    helm.sh/hook: test
spec:
  {{- include "warmset.hookPod" (merge (dict "args" $args) $self) | nindent 2 }}
{{- end }}
---
# These are not hooks, because `helm test --logs` assumes that every test hook is a pod.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "warmset.labels" $self | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "warmset.labels" $self | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: warmset-edit
subjects:
  - kind: ServiceAccount
    name: {{ $name }}
    namespace: {{ .Release.Namespace }}
