failure-threshold: style
ignored:
  # Debian and Ubuntu delete a version when they replace it, so such a pin soon breaks the build.
  - DL3008
