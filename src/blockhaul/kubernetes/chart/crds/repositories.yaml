# Written by `python -m blockhaul.kubernetes.operator.definitions`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: repositories.blockhaul.io}
spec:
  group: blockhaul.io
  scope: Namespaced
  names:
    kind: Repository
    plural: repositories
    singular: repository
    shortNames: [bhrepository]
    categories: [blockhaul]
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - {name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status'}
    - {name: URL, type: string, jsonPath: .spec.url}
    - {name: Backups, type: integer, jsonPath: .status.backups}
    - {name: Synced, type: date, jsonPath: .status.lastSyncTime}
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
              name: {type: string, maxLength: 63}
          spec:
            type: object
            properties:
              url:
                description: s3://BUCKET/PREFIX
                x-kubernetes-validations:
                - {rule: self == oldSelf, message: url cannot change; make another Repository}
                type: string
                maxLength: 1024
                pattern: ^s3://[A-Za-z0-9][-A-Za-z0-9._]*(/[^\s]*)?$
              secretName: {description: 'A Secret with password or key, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.',
                type: string, maxLength: 253, pattern: '^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$'}
              endpoint: {type: string, maxLength: 1024, pattern: '^https?://[^\s@]+$'}
              region: {type: string, maxLength: 63, pattern: '^[-A-Za-z0-9_]+$'}
              create: {description: Make the repository if there is none., type: boolean, default: false}
              syncEvery: {description: How often Backups are matched with it., type: string, maxLength: 32,
                pattern: '^([1-9][0-9]{0,3}[smhdw]){1,4}$', default: 1h}
              prune:
                type: object
                properties:
                  every: {description: How often space is freed. 0 is never., type: string, maxLength: 32,
                    pattern: '^(0|([1-9][0-9]{0,3}[smhdw]){1,4})$', default: 1d}
                  grace: {description: How long what is forgotten stays., type: string, maxLength: 32,
                    pattern: '^(0|([1-9][0-9]{0,3}[smhdw]){1,4})$', default: 3d}
              limits:
                type: object
                properties:
                  cpus: {type: number, minimum: 0.1, maximum: 256}
                  memory: {description: Such as 2Gi. Less than 256Mi counts as that., type: string, maxLength: 16,
                    pattern: '^[1-9][0-9]{0,5}(Ki|Mi|Gi)$'}
                  upload: {description: Bytes a second for each mover., type: string, maxLength: 16, pattern: '^[1-9][0-9]{0,5}(Ki|Mi|Gi)$'}
                  download: {description: Bytes a second for each mover., type: string, maxLength: 16,
                    pattern: '^[1-9][0-9]{0,5}(Ki|Mi|Gi)$'}
                description: Of a mover, in place of the operator's.
              ceph:
                type: object
                properties:
                  secretName: {description: 'A Secret with monitors, userID and userKey.', type: string,
                    maxLength: 253, pattern: '^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$'}
                required: [secretName]
                description: Lets movers ask librbd for changed blocks.
            required: [url, secretName]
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
              id: {type: string}
              snapshots: {type: integer}
              backups: {type: integer}
              listing:
                description: A pass over the repository's snapshots that is under way.
                type: object
                properties:
                  began: {type: string}
                  request: {type: string}
                  after: {type: string}
                  snapshots: {type: integer}
                  backups: {type: integer}
                required: [began, request]
              lastSyncTime: {type: string}
              lastSyncRequest: {type: string}
              syncFailures: {type: integer}
              lastPruneTime: {type: string}
              lastPruneRequest: {type: string}
