- id: pipeloom-validate
  name: pipeloom validate
  description: Checks that pipeline schedules are complete and cannot hang.
  entry: tools/validate-files
  language: script
  files: (^|/)schedules/.*\.(csv|json|loom|binpb|pb)$
  # The first run may build the command, which must happen only once.
  require_serial: true
