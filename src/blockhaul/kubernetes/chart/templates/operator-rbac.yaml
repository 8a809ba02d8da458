{{- if .Values.operator.enabled }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: blockhaul-operator
  namespace: {{ .Release.Namespace }}
---
# It cannot read a Secret. operator-admission.yaml narrows what it may write.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: blockhaul-operator
rules:
  - apiGroups: [blockhaul.io]
    resources: [repositories, schedules, backups, restores, moves]
    verbs: [get, list, watch, patch]
  - apiGroups: [blockhaul.io]
    resources: [repositories/status, schedules/status, backups/status, restores/status, moves/status]
    verbs: [patch]
  - apiGroups: [blockhaul.io]
    resources: [backups, restores, moves]
    verbs: [create, delete]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get, list, watch, create, delete]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshots]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshotcontents]
    verbs: [get]
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshotclasses]
    verbs: [list]
  - apiGroups: [cbt.storage.k8s.io]
    resources: [snapshotmetadataservices]
    verbs: [get]
  - apiGroups: [""]
    resources: [persistentvolumes]
    verbs: [get, list]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses]
    verbs: [list]
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [list]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  {{- if ne (toString .Values.operator.hooks) "false" }}
  # A WebSocket is opened with GET, and newer servers ask for create as well.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
  {{- end }}
  - apiGroups: [kubevirt.io]
    resources: [virtualmachines]
    verbs: [get, list, create]
  - apiGroups: [kubevirt.io]
    resources: [virtualmachineinstances]
    verbs: [get]
  - apiGroups: [subresources.kubevirt.io]
    resources: [virtualmachineinstances/freeze, virtualmachineinstances/unfreeze]
    verbs: [update]
  # For the movers' account in each namespace.
  - apiGroups: [""]
    resources: [serviceaccounts]
    verbs: [create]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [rolebindings]
    verbs: [create]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterroles]
    resourceNames: [blockhaul-mover]
    verbs: [bind]
  # It does not start without its admission policies.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
    resourceNames: [blockhaul-users, blockhaul-operator]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: blockhaul-operator
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: blockhaul-operator}
subjects:
  - {kind: ServiceAccount, name: blockhaul-operator, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: blockhaul-operator
  namespace: {{ .Release.Namespace }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [blockhaul-operator]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: blockhaul-operator
  namespace: {{ .Release.Namespace }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: blockhaul-operator}
subjects:
  - {kind: ServiceAccount, name: blockhaul-operator, namespace: {{ .Release.Namespace | quote }}}
---
# Bound in one namespace at a time.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: blockhaul-mover
rules:
  - apiGroups: [blockhaul.io]
    resources: [moves]
    verbs: [get]
  - apiGroups: [blockhaul.io]
    resources: [moves/status]
    verbs: [patch]
  # The SnapshotMetadata service asks for this of its callers.
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshots]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: blockhaul-edit
  labels:
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [blockhaul.io]
    resources: [repositories, schedules, backups, restores]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: blockhaul-view
  labels:
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [blockhaul.io]
    resources: [repositories, schedules, backups, restores, moves]
    verbs: [get, list, watch]
{{- end }}
