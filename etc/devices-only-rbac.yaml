# For `wagid run --devices-only` in a pod, as the service account akri/wagid-devices. Apply devices-rbac.yaml
# first. With the kubelet's own kubeconfig, none of this is needed.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: wagid-devices
  namespace: akri
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: wagid-devices-only
rules:
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch, create, update, delete]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
  - {apiGroups: [""], resources: [nodes], verbs: [get]}  # The owner of the slices.
  - {apiGroups: [""], resources: [pods], verbs: [list]}  # Whether an init container may still hold a slot.
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: wagid-devices-only
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: wagid-devices-only}
subjects: [{kind: ServiceAccount, name: wagid-devices, namespace: akri}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: wagid-devices-only
  namespace: default
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: wagid-devices}
subjects: [{kind: ServiceAccount, name: wagid-devices, namespace: akri}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: wagid-devices-only
  namespace: akri
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: wagid-devices}
subjects: [{kind: ServiceAccount, name: wagid-devices, namespace: akri}]
