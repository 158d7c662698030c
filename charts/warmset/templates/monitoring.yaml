{{- $monitoring := .Values.monitoring | default dict }}
{{- $self := dict "root" $ "component" "monitoring" }}

{{- with $monitors := $monitoring.podMonitors }}
{{- if .enabled }}
{{- range $component, $key := dict "operator" "operator" "device-plugin" "devicePlugin" }}
{{- if not (get $.Values $key).metricsPort }}
{{- fail (printf "monitoring.podMonitors has nothing to scrape: set %s.metricsPort, or disable the PodMonitors" $key) }}
{{- end }}
{{- $target := dict "root" $ "component" $component }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "warmset.name" $target }}
  namespace: {{ $.Release.Namespace }}
  labels:
    {{- include "warmset.labelsWith" (list $self $monitors.labels) | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "warmset.selectorLabels" $target | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      # A series' namespace is its job's, and not that of the pod that is scraped.
      honorLabels: true
      {{- with $monitors.interval }}
      interval: {{ . | quote }}
      {{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- if ($monitoring.rules).enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: warmset
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "warmset.labelsWith" (list $self $monitoring.rules.labels) | nindent 4 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | fromYaml | toYaml | nindent 2 }}
{{- end }}

{{- if ($monitoring.dashboard).enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: warmset-dashboard
  namespace: {{ $monitoring.dashboard.namespace | default .Release.Namespace | quote }}
  labels:
    {{- include "warmset.labelsWith" (list $self $monitoring.dashboard.labels) | nindent 4 }}
data:
  warmset.json: |
    {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
