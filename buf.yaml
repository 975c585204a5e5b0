version: v2
modules:
  - path: proto
lint:
  use:
    - STANDARD
    - COMMENTS
  # Standard methods return the resource itself, as Google's AIPs 131 to 134 ask.
  ignore_only:
    RPC_REQUEST_RESPONSE_UNIQUE: &resource_services
      - proto/triggerd/v1/agent.proto
      - proto/triggerd/v1/server.proto
      - proto/triggerd/v1/consumer.proto
      - proto/triggerd/v1/destination.proto
      - proto/triggerd/v1/receiver.proto
      - proto/triggerd/v1/trigger_service.proto
    RPC_RESPONSE_STANDARD_NAME: *resource_services
