{{- if .Values.operator.enabled }}
{{- $operator := printf "system:serviceaccount:%s:blockhaul-operator" .Release.Namespace }}
# Nobody can have the operator do what they may not do themselves.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: blockhaul-users
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [blockhaul.io]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE]
        resources: [repositories, schedules, backups, restores]
  matchConditions:
    # What the operator makes comes from a Schedule, which was checked, or from its hub.
    - name: not-the-operator
      expression: request.userInfo.username != '{{ $operator }}'
    - name: spec-is-new
      expression: oldObject == null || object.spec != oldObject.spec
  variables:
    - name: kind
      expression: request.resource.resource
    - name: spec
      expression: "variables.kind == 'schedules' ? dyn(object.spec).template : dyn(object.spec)"
  validations:
    - expression: >-
        variables.kind != 'repositories' ||
        authorizer.group('').resource('secrets').namespace(request.namespace)
        .name(variables.spec.secretName).check('get').allowed()
      message: to name a Secret in a Repository, you must be allowed to get it
      reason: Forbidden
    - expression: >-
        !has(variables.spec.ceph) ||
        authorizer.group('').resource('secrets').namespace(request.namespace)
        .name(variables.spec.ceph.secretName).check('get').allowed()
      message: to name a Ceph Secret in a Repository, you must be allowed to get it
      reason: Forbidden
    - expression: >-
        variables.kind != 'repositories' ||
        authorizer.group('').resource('pods').namespace(request.namespace).check('create').allowed()
      message: a Repository says where pods send the data of PVCs, so you must be allowed to create pods
      reason: Forbidden
    - expression: >-
        !has(variables.spec.hooks) ||
        authorizer.group('').resource('pods').subresource('exec').namespace(request.namespace)
        .check('create').allowed()
      message: to give hooks, you must be allowed to exec in the namespace's pods
      reason: Forbidden
    - expression: >-
        !(has(variables.spec.vms) || has(variables.spec.vmSelector)) || variables.spec.freeze == 'Never' ||
        authorizer.group('subresources.kubevirt.io').resource('virtualmachineinstances').subresource('freeze')
        .namespace(request.namespace).check('update').allowed()
      message: "you must be allowed to freeze VMs, or else give freeze: Never"
      reason: Forbidden
    - expression: >-
        variables.kind != 'restores' ||
        authorizer.group('').resource('persistentvolumeclaims').namespace(request.namespace)
        .check('create').allowed()
      message: to restore, you must be allowed to create PVCs
      reason: Forbidden
    - expression: >-
        variables.kind != 'restores' || !variables.spec.overwrite ||
        authorizer.group('').resource('persistentvolumeclaims').namespace(request.namespace)
        .check('delete').allowed()
      message: to overwrite PVCs, you must be allowed to delete them
      reason: Forbidden
    - expression: >-
        variables.kind != 'restores' || !variables.spec.createVms ||
        authorizer.group('kubevirt.io').resource('virtualmachines').namespace(request.namespace)
        .check('create').allowed()
      message: to give createVms, you must be allowed to create VirtualMachines
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: blockhaul-users
spec:
  policyName: blockhaul-users
  validationActions: [Deny]
---
# What RBAC cannot say: the operator runs only movers, and changes only what it made.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: blockhaul-operator
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: ["", batch, snapshot.storage.k8s.io, rbac.authorization.k8s.io]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE, DELETE]
        resources: [jobs, persistentvolumeclaims, volumesnapshots, serviceaccounts, rolebindings]
  matchConditions:
    - name: the-operator
      expression: request.userInfo.username == '{{ $operator }}'
  variables:
    - name: creates
      expression: "request.operation == 'CREATE' ? request.resource.resource : ''"
    - name: pod
      expression: dyn(object).spec.template.spec
  validations:
    - expression: >-
        oldObject == null ||
        (has(oldObject.metadata.labels) && 'blockhaul.io/managed' in oldObject.metadata.labels)
      message: the operator may change and delete only what it made
      reason: Forbidden
    - expression: >-
        variables.creates != 'jobs' || (
        variables.pod.serviceAccountName == 'blockhaul-mover' &&
        !has(variables.pod.initContainers) &&
        !has(variables.pod.hostNetwork) && !has(variables.pod.hostPID) && !has(variables.pod.hostIPC) &&
        variables.pod.volumes.all(v,
        has(v.secret) || has(v.projected) || has(v.emptyDir) || has(v.persistentVolumeClaim)) &&
        variables.pod.containers.all(c,
        c.image == '{{ include "blockhaul.image" . }}' &&
        c.command == ['python', '-m', 'blockhaul.kubernetes.mover'] && !has(c.args) &&
        c.env.all(e, e.name == 'BLOCKHAUL_MOVE') && !has(c.envFrom) &&
        !has(c.lifecycle) && !has(c.livenessProbe) && !has(c.readinessProbe) && !has(c.startupProbe) &&
        (!has(c.volumeMounts) || c.volumeMounts.all(m,
        m.mountPath.matches('^(/tmp|/run/blockhaul/[a-z]+|/volumes/[0-9]+)$'))) &&
        !has(c.workingDir) &&
        c.securityContext.allowPrivilegeEscalation == false &&
        c.securityContext.capabilities.add.all(a,
        a in ['CHOWN', 'DAC_OVERRIDE', 'FOWNER', 'FSETID', 'MKNOD', 'SETFCAP'])))
      message: the operator may run only unprivileged movers, from the chart's image
      reason: Forbidden
    - expression: >-
        !(variables.creates in ['serviceaccounts', 'rolebindings']) ||
        object.metadata.name == 'blockhaul-mover'
      message: the operator may make only the movers' account and its binding
      reason: Forbidden
    - expression: >-
        variables.creates != 'rolebindings' || (
        dyn(object).roleRef.kind == 'ClusterRole' && dyn(object).roleRef.name == 'blockhaul-mover' &&
        dyn(object).subjects.all(s,
        s.kind == 'ServiceAccount' && s.name == 'blockhaul-mover' && s.namespace == request.namespace))
      message: the operator may bind only the movers' role, to their account
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: blockhaul-operator
spec:
  policyName: blockhaul-operator
  validationActions: [Deny]
{{- end }}
