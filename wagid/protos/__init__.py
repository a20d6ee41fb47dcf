"""The gRPC contracts that wagid speaks: .proto files, and the stubs that `python -m wagid.protos` makes."""
