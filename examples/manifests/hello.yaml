# A static pod that needs no toolchain and no registry. `make run` serves it.
apiVersion: v1
kind: Pod
metadata:
  name: hello
  annotations:
    alpha.wagi.krustlet.dev/default-host: 127.0.0.1:3000
    alpha.wagi.krustlet.dev/modules: '{"hello": {"route": "/..."}}'
spec:
  containers:
    - name: hello
      image: file:../hello-wat/hello.wat # Relative to this file.
