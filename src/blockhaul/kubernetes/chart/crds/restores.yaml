# Written by `python -m blockhaul.kubernetes.operator.definitions`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: restores.blockhaul.io}
spec:
  group: blockhaul.io
  scope: Namespaced
  names:
    kind: Restore
    plural: restores
    singular: restore
    shortNames: [bhrestore]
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
              backup: {description: A Backup in this namespace., type: string, maxLength: 253, pattern: '^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$'}
              only:
                description: 'Of its items: pvc/NAME or vm/NAME.'
                type: array
                items: {type: string, maxLength: 257, pattern: '^(pvc|vm)/[a-z0-9]([-a-z0-9.]*[a-z0-9])?$'}
                maxItems: 1000
              repository: {description: 'With snapshot, in place of backup.', type: string, maxLength: 253,
                pattern: '^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$'}
              snapshot: {description: 'An id, a name or NAME@TIME.', type: string, maxLength: 512, minLength: 1}
              rename:
                type: object
                properties:
                  pvcs:
                    type: object
                    additionalProperties: {type: string, maxLength: 253, pattern: '^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$'}
                    maxProperties: 1000
                  vms:
                    type: object
                    additionalProperties: {type: string, maxLength: 253, pattern: '^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$'}
                    maxProperties: 1000
                description: New names, by the old ones.
              storageClassName: {description: Of new PVCs. By default as it was., type: string, maxLength: 253,
                pattern: '^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$'}
              accessModes:
                type: array
                items:
                  enum: [ReadWriteMany, ReadWriteOnce, ReadWriteOncePod]
                  type: string
                maxItems: 3
              overwrite: {description: 'Write into PVCs that exist, once no pod uses them.', type: boolean,
                default: false}
              createVms: {description: 'Make VirtualMachines too, halted.', type: boolean, default: false}
              timeout: {type: string, maxLength: 32, pattern: '^([1-9][0-9]{0,3}[smhdw]){1,4}$', default: 1d}
            x-kubernetes-validations:
            - {rule: has(self.backup) != has(self.snapshot) && has(self.snapshot) == has(self.repository),
              message: 'give either backup, or repository and snapshot'}
            - {rule: has(self.backup) || !has(self.only), message: only chooses among a Backup's items}
            - {rule: self == oldSelf, message: a Restore cannot change; make another}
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
