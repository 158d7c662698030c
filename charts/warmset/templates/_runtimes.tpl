{{/* The value defaultRuntime, which an upgrade with --reuse-values may lack. */}}
{{- define "warmset.askedDefaultRuntime" -}}
{{- ternary .Values.defaultRuntime "vllm" (hasKey .Values "defaultRuntime") -}}
{{- end }}

{{/* Not empty if the default runtime has vLLM's image for GPUs, and the nodes offer only CPU slots. */}}
{{- define "warmset.defaultRuntimeLacksGpus" -}}
{{- $values := get (.Values.runtimes | default dict) (include "warmset.askedDefaultRuntime" .) | default dict }}
{{- if and (eq .Values.devices.source "cpu") (regexMatch "/vllm-openai:v[0-9.]+(-cu[0-9]+)?$" ($values.image | default "")) }}true{{ end }}
{{- end }}

{{/* The default runtime, or nothing if it is one of the chart's that is turned off or cannot run. */}}
{{- define "warmset.defaultRuntime" -}}
{{- $name := include "warmset.askedDefaultRuntime" . }}
{{- $runtimes := .Values.runtimes | default dict }}
{{- $isCharts := or (hasKey $runtimes $name) (.Files.Get (printf "files/runtimes/%s.yaml" $name)) }}
{{- $values := get $runtimes $name }}
{{- $isOn := or (not $isCharts) (and $values (dig "enabled" true $values)) }}
{{- if and $isOn (not (include "warmset.defaultRuntimeLacksGpus" .)) }}{{ $name }}{{ end }}
{{- end }}
