{{- if .Values.keda.enabled -}}
{{- $keda := .Values.keda -}}
{{- if not .Values.serviceMonitor.enabled -}}
  {{- fail "keda needs serviceMonitor.enabled: its query selects by that scrape's labels" -}}
{{- end -}}
{{- if gt (int $keda.minReplicas) (int $keda.maxReplicas) -}}
  {{- fail "keda.minReplicas is above keda.maxReplicas" -}}
{{- end -}}
{{- $name := include "latentd.name" . -}}
{{- $ours := printf "{namespace=%q, service=%q}" .Release.Namespace $name -}}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $name }}
  labels: {{- include "latentd.labels" . | nindent 4 }}
spec:
  scaleTargetRef:
    name: {{ $name }}
  minReplicaCount: {{ $keda.minReplicas }}
  maxReplicaCount: {{ $keda.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown:
          stabilizationWindowSeconds: {{ $keda.scaleDownSeconds }}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ required "keda.prometheusUrl is required" $keda.prometheusUrl | quote }}
        # Running images count, or a pool that is just keeping up would shrink.
        query: sum(latentd_jobs_queued{{ $ours }}) + sum(latentd_jobs_running{{ $ours }})
        threshold: {{ $keda.picturesPerReplica | quote }}
        # A lost scrape is not an empty queue.
        ignoreNullValues: "false"
      {{- with $keda.authentication }}
        authModes: {{ $keda.authModes | quote }}
      authenticationRef:
        name: {{ quote . }}
      {{- end }}
{{- end }}
