# Written by `python -m blockhaul.kubernetes.operator.definitions`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: schedules.blockhaul.io}
spec:
  group: blockhaul.io
  scope: Namespaced
  names:
    kind: Schedule
    plural: schedules
    singular: schedule
    shortNames: [bhschedule]
    categories: [blockhaul]
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - {name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status'}
    - {name: Schedule, type: string, jsonPath: .spec.schedule}
    - {name: Paused, type: boolean, jsonPath: .spec.paused}
    - {name: Last success, type: date, jsonPath: .status.lastSuccessTime}
    - {name: Next, type: string, jsonPath: .status.nextScheduleTime}
    - {name: Message, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].message', priority: 1}
    - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
    schema:
      openAPIV3Schema:
        type: object
        required: [spec]
        properties:
          metadata:
            type: object
            properties:
              name: {type: string, maxLength: 47}
          spec:
            type: object
            properties:
              schedule: {description: 'Five cron fields, or @hourly, @daily, @weekly, @monthly or @yearly.',
                type: string, maxLength: 256, pattern: '^(@(hourly|daily|weekly|monthly|yearly)|\S+( +\S+){4})$'}
              template:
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
                              > 0)', message: 'In and NotIn need values, and the other operators take
                              none'}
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
                              > 0)', message: 'In and NotIn need values, and the other operators take
                              none'}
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
                                - {rule: '(self.operator in [''In'', ''NotIn'']) == (has(self.values)
                                    && size(self.values) > 0)', message: 'In and NotIn need values, and
                                    the other operators take none'}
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
                  snapshotTimeout: {description: For the storage to cut the snapshots., type: string,
                    maxLength: 32, pattern: '^([1-9][0-9]{0,3}[smhdw]){1,4}$', default: 5m}
                  volumeSnapshotClassName: {description: By default the driver's., type: string, maxLength: 253,
                    pattern: '^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$'}
                  timeout: {description: For the whole Backup., type: string, maxLength: 32, pattern: '^([1-9][0-9]{0,3}[smhdw]){1,4}$',
                    default: 1d}
                  deletionPolicy:
                    description: What deleting the Backup does to its snapshots.
                    enum: [Forget, Retain]
                    default: Retain
                    type: string
                required: [repository]
                description: Each Backup's spec.
                x-kubernetes-validations:
                - {rule: has(self.pvcSelector) || has(self.vmSelector) || has(self.pvcs) || has(self.vms),
                  message: 'give pvcSelector, vmSelector, pvcs or vms'}
              timeZone: {description: Such as Europe/Oslo., type: string, maxLength: 64, default: UTC}
              paused: {type: boolean, default: false}
              keep:
                type: object
                properties:
                  last: {type: integer, minimum: 0, maximum: 1000000, default: 0}
                  within: {type: string, maxLength: 32, pattern: '^([1-9][0-9]{0,3}[smhdw]){1,4}$'}
                  hourly: {type: integer, minimum: 0, maximum: 1000000, default: 0}
                  daily: {type: integer, minimum: 0, maximum: 1000000, default: 0}
                  weekly: {type: integer, minimum: 0, maximum: 1000000, default: 0}
                  monthly: {type: integer, minimum: 0, maximum: 1000000, default: 0}
                  yearly: {type: integer, minimum: 0, maximum: 1000000, default: 0}
                description: For each PVC and VM.
                x-kubernetes-validations:
                - {rule: has(self.within) || self.last + self.hourly + self.daily + self.weekly + self.monthly
                    + self.yearly > 0, message: 'these rules would keep nothing; give one above 0, or
                    leave keep out to keep all'}
              failedHistory: {description: How many Backups that stored nothing stay., type: integer,
                minimum: 0, maximum: 1000000, default: 3}
            required: [schedule, template]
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
              lastScheduleTime: {type: string}
              nextScheduleTime: {type: string}
              lastRunRequest: {type: string}
              lastBackup: {type: string}
              lastSuccessTime: {type: string}
              retainedFor: {type: string}
              lastRetentionTime: {type: string}
