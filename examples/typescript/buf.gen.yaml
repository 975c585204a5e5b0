version: v2
clean: true
inputs:
  - directory: ../../proto
plugins:
  - local: node_modules/.bin/protoc-gen-ts_proto
    out: gen
    strategy: all
    opt: [outputServices=grpc-js, env=node, esModuleInterop=true, importSuffix=.js]
