# Akri's two custom resources, for a cluster that does not have Akri. Do not apply this over Akri's own.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: configurations.akri.sh
spec:
  group: akri.sh
  scope: Namespaced
  names: {kind: Configuration, singular: configuration, plural: configurations, shortNames: [akric]}
  versions:
    - name: v0
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Capacity, type: integer, jsonPath: .spec.capacity}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          type: object
          description: Which devices the nodes look for, and how many containers may use each.
          required: [spec]
          properties:
            spec:
              type: object
              required: [discoveryHandler]
              properties:
                discoveryHandler:
                  type: object
                  required: [name]
                  properties:
                    name: {type: string, description: A backend or an external handler.}
                    discoveryDetails: {type: string, description: What it should look for; usually YAML.}
                    discoveryProperties:
                      type: array
                      nullable: true
                      description: Further inputs for it, such as credentials.
                      items:
                        type: object
                        required: [name]
                        properties:
                          name: {type: string, pattern: "^[_A-Za-z][_A-Za-z0-9]*$"}
                          value: {type: string, nullable: true}
                          valueFrom:
                            type: object
                            nullable: true
                            properties:
                              secretKeyRef: &reference
                                type: object
                                required: [name, key]
                                properties:
                                  name: {type: string}
                                  key: {type: string}
                                  namespace: {type: string}
                                  optional: {type: boolean}
                              configMapKeyRef: *reference
                capacity: {type: integer, default: 1, description: "Slots for each device, across all nodes."}
                brokerProperties:
                  type: object
                  description: Environment variables for each container that gets a device.
                  additionalProperties: {type: string}
                brokerSpec: &controller
                  type: object
                  nullable: true
                  description: Needs Akri's controller.
                  x-kubernetes-preserve-unknown-fields: true
                instanceServiceSpec: *controller
                configurationServiceSpec: *controller
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: instances.akri.sh
spec:
  group: akri.sh
  scope: Namespaced
  names: {kind: Instance, singular: instance, plural: instances, shortNames: [akrii]}
  versions:
    - name: v0
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Config, type: string, jsonPath: .spec.configurationName}
        - {name: Shared, type: boolean, jsonPath: .spec.shared}
        - {name: Nodes, type: string, jsonPath: .spec.nodes}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          type: object
          description: One discovered device. The nodes that see it write this.
          required: [spec]
          properties:
            spec:
              type: object
              required: [configurationName, cdiName, capacity]
              properties:
                configurationName: {type: string}
                cdiName: {type: string}
                capacity: {type: integer, minimum: 0}
                shared: {type: boolean, default: false}
                brokerProperties:
                  type: object
                  default: {}
                  additionalProperties: {type: string}
                nodes:
                  type: array
                  default: []
                  items: {type: string}
                  x-kubernetes-list-type: set
                deviceUsage:
                  type: object
                  description: Who holds each slot. One that is absent or empty is free.
                  default: {}
                  additionalProperties: {type: string}
                  x-kubernetes-map-type: granular
