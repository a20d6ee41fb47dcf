# After `kubectl apply -f` of this file, a pod needs only `runtimeClassName: wagi` to run on wagid nodes.
# For nodes with another --node-arch, change the three values.
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: wagi
handler: wagi
scheduling:
  nodeSelector:
    kubernetes.io/arch: wasm32-wagi
  tolerations:
    - key: kubernetes.io/arch
      operator: Equal
      value: wasm32-wagi
      effect: NoSchedule
    - key: kubernetes.io/arch
      operator: Equal
      value: wasm32-wagi
      effect: NoExecute
