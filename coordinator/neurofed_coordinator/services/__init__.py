"""The gRPC services, and the gate that every call passes first."""
