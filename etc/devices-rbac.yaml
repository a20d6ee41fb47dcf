# What nodes need to serve Configurations, granted only in the namespaces of `deviceNamespaces`.
# Nodes cannot write Configurations. For another namespace, copy one RoleBinding.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: wagid-devices
rules:
  - {apiGroups: [akri.sh], resources: [configurations], verbs: [list, watch]}
  - {apiGroups: [akri.sh], resources: [instances], verbs: [get, list, watch, create, update, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: wagid-devices
  namespace: default
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: wagid-devices}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}
---
apiVersion: v1
kind: Namespace
metadata:
  name: akri
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: wagid-devices
  namespace: akri
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: wagid-devices}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}
