# Written by `python -m blockhaul.kubernetes.operator.definitions`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: moves.blockhaul.io}
spec:
  group: blockhaul.io
  scope: Namespaced
  names:
    kind: Move
    plural: moves
    singular: move
    shortNames: [bhmove]
    categories: [blockhaul]
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - {name: Task, type: string, jsonPath: .spec.order.task.kind}
    - {name: Phase, type: string, jsonPath: .status.phase}
    - {name: Bytes, type: integer, jsonPath: .status.progress.done}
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
          spec: {type: object, x-kubernetes-preserve-unknown-fields: true}
          status: {type: object, x-kubernetes-preserve-unknown-fields: true}
