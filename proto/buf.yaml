version: v2
lint:
  use: [STANDARD, COMMENT_SERVICE, COMMENT_RPC, COMMENT_MESSAGE]
  except:
    # The folders are named for the Python package that holds the stubs.
    - PACKAGE_DIRECTORY_MATCH
    # Callers know the service as pipit.v1.Inference.
    - SERVICE_SUFFIX
  ignore_only:
    # The Open Inference Protocol fixes these names, and documents its own messages.
    PACKAGE_VERSION_SUFFIX: [pipit_proto/kserve]
    COMMENT_MESSAGE: [pipit_proto/kserve]
