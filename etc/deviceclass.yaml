# Every device that wagid serves through DRA. Claims narrow it down with selectors.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: devices.wagid
spec:
  selectors:
    - cel:
        expression: device.driver == "devices.wagid"
