{{- if .Values.hub.enabled }}
{{- $values := .Values.hub }}
{{- if and (gt (int $values.replicas) 1) (not $values.database) }}
{{- fail "replicas of the hub cannot share SQLite; set hub.database, or hub.replicas=1" }}
{{- end }}
{{- if regexMatch "^[^/]*//[^/@]*:[^@]*@|(?i:password)\\s*=" $values.database }}
{{- fail "hub.database would show its password to all who see the pod; put that in hub.databaseSecret" }}
{{- end }}
{{- if eq (empty $values.tlsSecret) (not $values.insecure) }}
{{- fail "set either hub.tlsSecret, or hub.insecure=true for plain HTTP" }}
{{- end }}
{{- $_ := required "name a Secret that holds the first admin's token in hub.adminSecret" $values.adminSecret }}
{{- $secrets := dict "admin" $values.adminSecret "database" $values.databaseSecret "webhook" $values.webhookSecret "tls" $values.tlsSecret }}
{{- $probes := dict "port" 8420 "scheme" (ternary "HTTP" "HTTPS" $values.insecure) }}
{{- $part := dict "root" $ "name" "hub" "values" $values "probes" $probes "recreate" (not $values.database) }}
{{ include "blockhaul.deployment" $part }}
      automountServiceAccountToken: false
      containers:
        - {{- include "blockhaul.container" $part | nindent 10 }}
          args:
            - --listen=0.0.0.0:8420
            - --admin-token-file=/etc/blockhaul/admin/token
            {{- if $values.database }}
            - {{ print "--database=" $values.database | quote }}
            {{- else }}
            - --data=/var/lib/blockhaul/hub
            {{- end }}
            {{- if $values.databaseSecret }}
            - --database-password-file=/etc/blockhaul/database/password
            {{- end }}
            {{- if $values.webhookSecret }}
            - --webhook-file=/etc/blockhaul/webhook/url
            {{- end }}
            {{- if $values.tlsSecret }}
            - --tls-cert=/etc/blockhaul/tls/tls.crt
            - --tls-key=/etc/blockhaul/tls/tls.key
            {{- end }}
            {{- range $values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env: {{ toJson $values.env }}
          ports:
            - {name: hub, containerPort: 8420}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- range $name, $secret := $secrets }}
            {{- if $secret }}
            - {name: {{ $name }}, mountPath: /etc/blockhaul/{{ $name }}, readOnly: true}
            {{- end }}
            {{- end }}
            {{- if not $values.database }}
            - {name: data, mountPath: /var/lib/blockhaul}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- range $name, $secret := $secrets }}
        {{- if $secret }}
        - {name: {{ $name }}, secret: {secretName: {{ quote $secret }}, defaultMode: 0440}}
        {{- end }}
        {{- end }}
{{- if not $values.database }}
        - {name: data, persistentVolumeClaim: {claimName: {{ include "blockhaul.name" $part }}}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "blockhaul.metadata" $part | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep # it outlasts `helm uninstall`
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: {{ quote $values.storage.size }}}}
  {{- with $values.storage.className }}
  storageClassName: {{ quote . }}
  {{- end }}
{{- end }}
{{ include "blockhaul.companions" $part }}
{{- end }}
