# Written by `python -m blockhaul.kubernetes.operator.definitions`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: backups.blockhaul.io}
spec:
  group: blockhaul.io
  scope: Namespaced
  names:
    kind: Backup
    plural: backups
    singular: backup
    shortNames: [bhbackup]
    categories: [blockhaul]
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - {name: Phase, type: string, jsonPath: .status.phase}
    - {name: Progress, type: string, jsonPath: .status.progress}
    - {name: Repository, type: string, jsonPath: .status.repository}
    - {name: Started, type: date, jsonPath: .status.startTime}
    - {name: Message, type: string, jsonPath: .status.message, priority: 1}
    - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
    schema:
      openAPIV3Schema:
        type: object
        required: [spec]
        properties:
          metadata:
            type: object
            properties:
              name: {type: string, maxLength: 63}
          spec:
            type: object
            properties:
              repository: {description: A Repository in this namespace., type: string, maxLength: 253,
                pattern: '^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$'}
              pvcSelector:
                type: object
                properties:
                  matchLabels:
                    type: object
                    additionalProperties: {type: string, maxLength: 63, pattern: '^[-A-Za-z0-9_.]*$'}
                    maxProperties: 32
                  matchExpressions:
                    type: array
                    items:
                      type: object
                      properties:
                        key: {type: string, maxLength: 317, pattern: '^[A-Za-z0-9][-A-Za-z0-9_./]*$'}
                        operator:
                          enum: [DoesNotExist, Exists, In, NotIn]
                          type: string
                        values:
                          type: array
                          items: {type: string, maxLength: 63, pattern: '^[-A-Za-z0-9_.]*$'}
                          maxItems: 64
                      required: [key, operator]
                      x-kubernetes-validations:
                      - {rule: '(self.operator in [''In'', ''NotIn'']) == (has(self.values) && size(self.values)
                          > 0)', message: 'In and NotIn need values, and the other operators take none'}
                    maxItems: 32
                description: PVCs by label. {} is all of them.
              vmSelector:
                type: object
                properties:
                  matchLabels:
                    type: object
                    additionalProperties: {type: string, maxLength: 63, pattern: '^[-A-Za-z0-9_.]*$'}
                    maxProperties: 32
                  matchExpressions:
                    type: array
                    items:
                      type: object
                      properties:
                        key: {type: string, maxLength: 317, pattern: '^[A-Za-z0-9][-A-Za-z0-9_./]*$'}
                        operator:
                          enum: [DoesNotExist, Exists, In, NotIn]
                          type: string
                        values:
                          type: array
                          items: {type: string, maxLength: 63, pattern: '^[-A-Za-z0-9_.]*$'}
                          maxItems: 64
                      required: [key, operator]
                      x-kubernetes-validations:
                      - {rule: '(self.operator in [''In'', ''NotIn'']) == (has(self.values) && size(self.values)
                          > 0)', message: 'In and NotIn need values, and the other operators take none'}
                    maxItems: 32
                description: VirtualMachines by label.
              pvcs:
                description: PVCs by name.
                type: array
                items: {type: string, maxLength: 253, pattern: '^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$'}
                maxItems: 1000
              vms:
                description: VirtualMachines by name.
                type: array
                items: {type: string, maxLength: 253, pattern: '^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$'}
                maxItems: 1000
              tags:
                description: For the snapshots.
                type: array
                items:
                  x-kubernetes-validations:
                  - {rule: '!self.matches(''^(backup=|schedule=|\\s)'')', message: backup= and schedule=
                      are the operator's}
                  type: string
                  maxLength: 256
                  minLength: 1
                maxItems: 32
              hooks:
                type: array
                items:
                  type: object
                  properties:
                    podSelector:
                      type: object
                      properties:
                        matchLabels:
                          type: object
                          additionalProperties: {type: string, maxLength: 63, pattern: '^[-A-Za-z0-9_.]*$'}
                          maxProperties: 32
                        matchExpressions:
                          type: array
                          items:
                            type: object
                            properties:
                              key: {type: string, maxLength: 317, pattern: '^[A-Za-z0-9][-A-Za-z0-9_./]*$'}
                              operator:
                                enum: [DoesNotExist, Exists, In, NotIn]
                                type: string
                              values:
                                type: array
                                items: {type: string, maxLength: 63, pattern: '^[-A-Za-z0-9_.]*$'}
                                maxItems: 64
                            required: [key, operator]
                            x-kubernetes-validations:
                            - {rule: '(self.operator in [''In'', ''NotIn'']) == (has(self.values) && size(self.values)
                                > 0)', message: 'In and NotIn need values, and the other operators take
                                none'}
                          maxItems: 32
                    container: {description: By default the pod's first., type: string, maxLength: 253,
                      pattern: '^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$'}
                    pre:
                      description: Runs before the snapshots, with no shell.
                      type: array
                      items: {type: string, maxLength: 4096}
                      maxItems: 64
                    post:
                      description: Runs after them, whatever happened. It may run twice.
                      type: array
                      items: {type: string, maxLength: 4096}
                      maxItems: 64
                    timeout: {type: string, maxLength: 32, pattern: '^([1-9][0-9]{0,3}[smhdw]){1,4}$',
                      default: 30s}
                    onError:
                      enum: [Continue, Fail]
                      default: Fail
                      type: string
                  required: [podSelector]
                  x-kubernetes-validations:
                  - {rule: (has(self.pre) && size(self.pre) > 0) || (has(self.post) && size(self.post)
                      > 0), message: a hook needs pre or post}
                maxItems: 16
              freeze:
                enum: [IfPossible, Never, Required]
                default: IfPossible
                type: string
              freezeTimeout: {description: After this a guest thaws by itself., type: string, maxLength: 32,
                pattern: '^([1-9][0-9]{0,3}[smhdw]){1,4}$', default: 1m}
              snapshotTimeout: {description: For the storage to cut the snapshots., type: string, maxLength: 32,
                pattern: '^([1-9][0-9]{0,3}[smhdw]){1,4}$', default: 5m}
              volumeSnapshotClassName: {description: By default the driver's., type: string, maxLength: 253,
                pattern: '^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$'}
              timeout: {description: For the whole Backup., type: string, maxLength: 32, pattern: '^([1-9][0-9]{0,3}[smhdw]){1,4}$',
                default: 1d}
              deletionPolicy:
                description: What deleting the Backup does to its snapshots.
                enum: [Forget, Retain]
                default: Retain
                type: string
              importedFrom: {description: Set on a Backup found in the repository., type: string, maxLength: 249}
            required: [repository]
            x-kubernetes-validations:
            - {rule: has(self.pvcSelector) || has(self.vmSelector) || has(self.pvcs) || has(self.vms)
                || has(self.importedFrom), message: 'give pvcSelector, vmSelector, pvcs or vms'}
            - {rule: has(self.repository) == has(oldSelf.repository) && (!has(self.repository) || self.repository
                == oldSelf.repository) && has(self.pvcSelector) == has(oldSelf.pvcSelector) && (!has(self.pvcSelector)
                || self.pvcSelector == oldSelf.pvcSelector) && has(self.vmSelector) == has(oldSelf.vmSelector)
                && (!has(self.vmSelector) || self.vmSelector == oldSelf.vmSelector) && has(self.pvcs)
                == has(oldSelf.pvcs) && (!has(self.pvcs) || self.pvcs == oldSelf.pvcs) && has(self.vms)
                == has(oldSelf.vms) && (!has(self.vms) || self.vms == oldSelf.vms) && has(self.tags) ==
                has(oldSelf.tags) && (!has(self.tags) || self.tags == oldSelf.tags) && has(self.hooks)
                == has(oldSelf.hooks) && (!has(self.hooks) || self.hooks == oldSelf.hooks) && has(self.freeze)
                == has(oldSelf.freeze) && (!has(self.freeze) || self.freeze == oldSelf.freeze) && has(self.freezeTimeout)
                == has(oldSelf.freezeTimeout) && (!has(self.freezeTimeout) || self.freezeTimeout == oldSelf.freezeTimeout)
                && has(self.snapshotTimeout) == has(oldSelf.snapshotTimeout) && (!has(self.snapshotTimeout)
                || self.snapshotTimeout == oldSelf.snapshotTimeout) && has(self.volumeSnapshotClassName)
                == has(oldSelf.volumeSnapshotClassName) && (!has(self.volumeSnapshotClassName) || self.volumeSnapshotClassName
                == oldSelf.volumeSnapshotClassName) && has(self.timeout) == has(oldSelf.timeout) && (!has(self.timeout)
                || self.timeout == oldSelf.timeout) && has(self.importedFrom) == has(oldSelf.importedFrom)
                && (!has(self.importedFrom) || self.importedFrom == oldSelf.importedFrom), message: only
                deletionPolicy can change; make another Backup}
          status:
            type: object
            properties:
              conditions:
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys: [type]
                type: array
                items:
                  type: object
                  properties:
                    type: {type: string}
                    status:
                      enum: ['False', 'True']
                      type: string
                    reason: {type: string}
                    message: {type: string}
                    lastTransitionTime: {type: string}
                    observedGeneration: {type: integer}
                  required: [type, status, reason, lastTransitionTime]
              phase:
                enum: [Completed, Failed, Forgotten, Imported, Moving, PartiallyFailed, Pending, Snapshotting]
                type: string
              message: {type: string}
              progress: {type: string}
              bytesDone: {type: integer}
              bytesTotal: {type: integer}
              startTime: {type: string}
              completionTime: {type: string}
              repository: {type: string}
              repositoryUid: {type: string}
              items:
                type: array
                items:
                  description: One PVC or VM, which is one snapshot in the repository.
                  type: object
                  properties:
                    name: {type: string}
                    phase:
                      enum: [Completed, Failed, Forgotten, Incomplete, Moving, Waiting]
                      type: string
                    message: {type: string}
                    pvcs:
                      type: array
                      items: {type: string}
                    snapshot: {type: string}
                    time: {type: string}
                    size: {type: integer}
                    consistency: {type: string}
                    tracking: {type: string}
                    bytesRead: {type: integer}
                    bytesUploaded: {type: integer}
                    bytesWritten: {type: integer}
                  required: [name, phase]
              tag: {type: string}
              attempt: {type: integer}
              hookFailure: {type: string}
